/* The arena's memory: one sparse, sealed memfd. The cache says which ranges to commit and to release, and
 * this does it off the event loop. A daemon never takes over an earlier one's arena, since reads that a
 * killed daemon had started may still write to it.
 *
 * Pages are committed by workers, as huge pages where the kernel has any, so that reads never fault. They
 * are released by a thread of its own, which never waits for a device. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "cache/cache.h"
#include "daemon/io/workers.h"
#include "daemon/memory/sealed_memfd.h"

typedef struct {
    SealedMemfd memory;
    Cache *cache;
    unsigned n_nodes; /* over which it is interleaved */
    bool *is_small;   /* by page: it is made of small pages, which are sixty times slower to release */
    _Atomic uint64_t committed, small_bytes;

    STAILQ_HEAD(, PageChange) commits; /* in the order of their starts */
    size_t n_commits, n_releases;      /* under way */
    size_t most_commits;

    pthread_t releaser;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t work_arrived;
    JobList quick, slow; /* releases of huge pages go first */
    bool stopping;
} Arena;

/* The caller then sets `cache`. */
int arena_init(Arena *arena, uint64_t size);
/* Nothing may be under way. */
void arena_deinit(Arena *arena);

/* Starts the releases that the cache has chosen. */
void arena_release(Arena *arena);
/* Starts as many commits as the need is worth. */
void arena_commit(Arena *arena, MemoryNeed need);
/* Has absent pages released again, if a client has faulted some back in. */
void arena_sweep(Arena *arena);

uint64_t arena_measure_committed(const Arena *arena);
