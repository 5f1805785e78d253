#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/array.h"
#include "client/mx/path.h"

typedef void (*PieceFunction)(const void *job, size_t piece, unsigned thread);

struct expertd_mx_engine {
    const VectorPath *path;
    expertd_mx_schedule schedule;
    size_t l2_bytes, l3_bytes;
    unsigned n_threads; /* the caller is thread 0 */
    Scratch block_memory;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic uint64_t round; /* raised under the lock for each job, and to stop */
    atomic_uint n_working, n_named;
    bool stopping;
    PieceFunction function;
    const void *job;
    size_t n_pieces;
    _Atomic size_t next_piece;
    pthread_t helpers[];
};

/* Calls `function` for each piece, on all threads, and returns when all are done. */
void engine_share(expertd_mx_engine *engine, PieceFunction function, const void *job, size_t n_pieces);
