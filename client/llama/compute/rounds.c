#include "client/llama/compute/rounds.h"

#include <sched.h>
#include <stdbool.h>

#include "base/clock.h"
#include "base/processors.h"
#include "base/system.h"

#define FINISHED ((uint32_t)1 << 31)

/* A thread spins for longer than a chunk takes, so that hits make no system call. */
#define SPIN (100 * MICROSECOND)
/* It then yields for longer than a read takes. That leaves the core to the daemon, and resumes sooner than a
 * sleep would. */
#define YIELD (2 * MILLISECOND)
#define YIELD_INTERVAL (50 * MICROSECOND)
/* A thread that lost its core in mid-chunk is back after another program's time slice. If the waiting one
 * gave way, the kernel would put both on one core, where each barrier of ggml's then costs a time slice. */
#define SPIN_FOR_CHUNKS (10 * MILLISECOND)

static void await_round(Rounds *rounds, uint32_t seen, int n_threads) {
    uint64_t start = now_ns(), yields_at = SPIN;
    /* With more threads than cores, the one that is awaited may need this very core. */
    bool has_own_core = n_threads <= CPU_COUNT(processors_at_start());

    while (atomic_load_explicit(&rounds->end, memory_order_relaxed) == seen) {
        uint64_t waited = now_ns() - start;

        if (waited < yields_at || (waited < SPIN_FOR_CHUNKS && has_own_core && rounds->done < seen)) {
            processor_relax();
        } else if (waited < YIELD) {
            sched_yield();
            yields_at = waited + YIELD_INTERVAL;
        } else {
            rounds->n_sleepers++;
            futex_wait(&rounds->end, seen, 0);
            rounds->n_sleepers--;
        }
    }
}

static void lead(Rounds *rounds, const RoundsWork *work, void *job) {
    uint32_t n_chunks = work->plan_round(job), start = rounds->lanes->n_planned;

    rounds->lanes->n_planned += n_chunks;
    rounds->start = rounds->done = start;
    rounds->end = n_chunks ? start + n_chunks : FINISHED;
    if (rounds->n_sleepers)
        futex_wake_all(&rounds->end);
}

/* A lane holds neighbouring chunks, since weights stream faster when each prefetches the start of the next. A
 * thread that comes too late finds every lane of its round empty, because their numbers only rise. Returns
 * how many chunks it did. */
static uint32_t take_part(Rounds *rounds, const RoundsWork *work, void *job, uint32_t end, uint32_t thread,
                          uint32_t n_lanes) {
    uint32_t start = rounds->start, n_done = 0;

    for (uint32_t i = 0; start < end && i < n_lanes; i++) {
        uint64_t lane = (thread + i) % n_lanes;
        uint32_t first = start + (uint32_t)((end - start) * lane / n_lanes);
        uint32_t last = start + (uint32_t)((end - start) * (lane + 1) / n_lanes);
        _Atomic uint32_t *next = &rounds->lanes->lanes[lane].next;

        for (uint32_t seen, chunk; first < last && (seen = *next, chunk = MAX(seen, first)) < last;)
            if (atomic_compare_exchange_weak(next, &seen, chunk + 1)) {
                work->do_chunk(job, chunk - start);
                n_done++;
            }
    }
    return n_done;
}

void rounds_join(Rounds *rounds, const RoundsWork *work, void *job, int thread, int n_threads) {
    if (!rounds->started && !atomic_exchange(&rounds->started, true))
        lead(rounds, work, job);

    for (uint32_t end; !((end = rounds->end) & FINISHED);) {
        uint32_t n_done =
            take_part(rounds, work, job, end, (uint32_t)thread, (uint32_t)MIN(n_threads, MOST_LANES));

        if (n_done && atomic_fetch_add(&rounds->done, n_done) + n_done == end)
            lead(rounds, work, job);
        else
            await_round(rounds, end, n_threads);
    }
}
