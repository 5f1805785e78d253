#include "client/llama/compute/rounds.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define FINISHED ((uint32_t)1 << 31)

/* A thread spins for longer than a piece takes, so that hits make no system call. */
#define SPIN (100 * MICROSECOND)
/* It then yields for longer than a read takes. That leaves the core to the daemon, and resumes sooner than a
 * sleep would. */
#define YIELD (2 * MILLISECOND)

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_round(Rounds *rounds, uint32_t seen) {
    uint64_t start = now_ns();

    while (atomic_load_explicit(&rounds->published, memory_order_relaxed) == seen) {
        uint64_t waited = now_ns() - start;

        if (waited < SPIN) {
            relax();
        } else if (waited < YIELD) {
            sched_yield();
        } else {
            rounds->n_sleepers++;
            syscall(SYS_futex, &rounds->published, FUTEX_WAIT_PRIVATE, seen, NULL);
            rounds->n_sleepers--;
        }
    }
}

static void lead(Rounds *rounds, const RoundsWork *work, void *job) {
    uint32_t n_pieces = work->plan_round(job);

    rounds->round_start = rounds->done;
    rounds->published += n_pieces ? n_pieces : FINISHED;
    if (rounds->n_sleepers)
        syscall(SYS_futex, &rounds->published, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void rounds_join(Rounds *rounds, const RoundsWork *work, void *job) {
    if (!atomic_exchange(&rounds->started, true))
        lead(rounds, work, job);

    for (uint32_t end; !((end = rounds->published) & FINISHED);) {
        uint32_t piece = rounds->claimed;

        if (piece >= end) {
            await_round(rounds, end);
        } else if (atomic_compare_exchange_weak(&rounds->claimed, &piece, piece + 1)) {
            work->do_piece(job, piece - rounds->round_start);
            if (++rounds->done == end)
                lead(rounds, work, job);
        }
    }
}
