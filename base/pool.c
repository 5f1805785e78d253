#include "base/pool.h"

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/macros.h"
#include "base/system.h"

/* Threads spin first, because jobs follow each other sooner than a sleeper would wake. The limit is a few
 * times the cost of sleeping and waking, so spinning in vain costs little more than sleeping would have. */
#define SPIN (200 * MICROSECOND)

/* A count that threads may sleep on. */
typedef struct {
    _Atomic uint32_t count, n_sleepers;
} Signal;

struct Pool {
    /* Chunks are numbered through all jobs, so a helper that comes late cannot take one twice. A job stays as
     * it is while any of its chunks is unfinished. */
    _Atomic uint64_t next, end, done;
    uint64_t first;
    ChunkFunction function;
    const void *job;

    Signal begun, finished;
    atomic_bool is_stopping;
    atomic_uint n_named;
    unsigned n_helpers;
    pthread_t helpers[];
};

static void signal_raise(Signal *signal) {
    signal->count++;
    if (signal->n_sleepers)
        futex_wake_all(&signal->count);
}

static void signal_await(Signal *signal, uint32_t seen, void (*pause)(void)) {
    for (uint64_t end = now_ns() + SPIN; signal->count == seen && now_ns() < end;)
        pause();
    while (signal->count == seen) {
        signal->n_sleepers++;
        futex_wait(&signal->count, seen, 0);
        signal->n_sleepers--;
    }
}

static void take_chunks(Pool *pool, unsigned thread) {
    for (uint64_t chunk, end; chunk = pool->next, end = pool->end, chunk < end;)
        if (atomic_compare_exchange_weak(&pool->next, &chunk, chunk + 1)) {
            pool->function(pool->job, chunk - pool->first, thread);
            if (++pool->done == end)
                signal_raise(&pool->finished);
        }
}

/* The next job may be waiting for a program that needs this very core, such as the daemon. */
static void give_way(void) {
    sched_yield();
}

static void *help(void *argument) {
    Pool *pool = argument;
    unsigned thread = ++pool->n_named;

    for (uint32_t seen; seen = pool->begun.count, !pool->is_stopping;) {
        take_chunks(pool, thread);
        signal_await(&pool->begun, seen, give_way);
    }
    return NULL;
}

void pool_share(Pool *pool, ChunkFunction function, const void *job, size_t n_chunks) {
    uint32_t seen = pool->finished.count;

    if (!n_chunks)
        return;
    pool->function = function;
    pool->job = job;
    pool->first = pool->end;
    pool->end += n_chunks;
    if (n_chunks > 1)
        signal_raise(&pool->begun);
    take_chunks(pool, 0);
    signal_await(&pool->finished, seen, processor_relax);
}

int pool_new(const char *name, unsigned n_threads, Pool **ret) {
    Pool *pool = calloc(1, sizeof(*pool) + n_threads * sizeof(pthread_t));

    if (!pool)
        return fail_no_memory();
    for (; pool->n_helpers + 1 < n_threads; pool->n_helpers++) {
        int r = thread_start(&pool->helpers[pool->n_helpers], name, help, pool);

        if (r < 0) {
            pool_free(pool);
            return r;
        }
    }
    *ret = pool;
    return 0;
}

void pool_free(Pool *pool) {
    if (!pool)
        return;
    pool->is_stopping = true;
    signal_raise(&pool->begun);
    while (pool->n_helpers)
        pthread_join(pool->helpers[--pool->n_helpers], NULL);
    free(pool);
}
