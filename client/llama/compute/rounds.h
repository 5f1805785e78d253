/* Rounds of work for threads that have no barrier: those inside one of ggml's custom ops.
 *
 * A round's chunks are divided among lanes, one for each thread and each on a cache line of its own. A thread
 * empties its own lane, and then helps with the others. Whoever finishes a round's last chunk plans the next,
 * alone, and may block while doing so. Nobody waits for a thread that has not arrived. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/macros.h"

/* Further threads share lanes. A thread looks at every lane in each round, so they are not free. */
#define MOST_LANES 64

/* It starts zeroed, and serves one job after another. Chunks are numbered through all their rounds, up to
 * 2^31, so no lane has to be reset. */
typedef struct {
    struct {
        _Alignas(CACHE_LINE) _Atomic uint32_t next;
    } lanes[MOST_LANES];
    _Alignas(CACHE_LINE) uint32_t n_planned;
} Lanes;

/* One job. All but `lanes` starts zeroed. */
typedef struct {
    Lanes *lanes;
    _Atomic uint32_t start;
    _Atomic uint32_t end; /* a futex; its top bit ends the work */
    atomic_bool started;
    _Alignas(CACHE_LINE) _Atomic uint32_t done;
    _Atomic uint32_t n_sleepers;
} Rounds;

typedef struct {
    uint32_t (*plan_round)(void *job); /* returns the number of chunks, or 0 at the end */
    void (*do_chunk)(void *job, uint32_t chunk);
} RoundsWork;

/* Returns when all the work is done. A job's threads must all give the same `n_threads`. */
void rounds_join(Rounds *rounds, const RoundsWork *work, void *job, int thread, int n_threads);
