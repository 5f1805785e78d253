#include "client/llama/compute/rounds.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/system.h"

#define FINISHED ((uint32_t)1 << 31)
/* A thread that loses its core holds up no more pieces than this. */
#define MOST_SHARE 16U

/* A thread spins for longer than a piece takes, so that hits make no system call. */
#define SPIN (100 * MICROSECOND)
/* It then yields for longer than a read takes. That leaves the core to the daemon, and resumes sooner than a
 * sleep would. */
#define YIELD (2 * MILLISECOND)
/* A thread that lost its core in mid-piece is back after another program's time slice. If the waiting one
 * gave way, the kernel would put both on one core, where each barrier of ggml's then costs a time slice. */
#define SPIN_FOR_PIECES (10 * MILLISECOND)

static int n_cores;

/* This runs before llama.cpp binds any thread to a core. */
__attribute__((constructor)) static void count_cores(void) {
    n_cores = (int)processors_available();
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_round(Rounds *rounds, uint32_t seen, int n_threads) {
    uint64_t start = now_ns();

    while (atomic_load_explicit(&rounds->published, memory_order_relaxed) == seen) {
        uint64_t waited = now_ns() - start;
        /* With more threads than cores, the one that is awaited may need this very core. */
        bool holds_core = n_threads <= n_cores && rounds->done != seen;

        if (waited < (holds_core ? SPIN_FOR_PIECES : SPIN)) {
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

/* Weights stream faster when a thread takes neighbouring pieces, since each prefetches the start of the next.
 * Shares shrink towards the end of a round, so that the threads finish together. */
static uint32_t share_of(uint32_t n_left, int n_threads) {
    return MAX(MIN(n_left / (2 * (uint32_t)n_threads), MOST_SHARE), 1);
}

void rounds_join(Rounds *rounds, const RoundsWork *work, void *job, int n_threads) {
    if (!atomic_exchange(&rounds->started, true))
        lead(rounds, work, job);

    for (uint32_t end; !((end = rounds->published) & FINISHED);) {
        uint32_t piece = rounds->claimed;

        if (piece >= end) {
            await_round(rounds, end, n_threads);
            continue;
        }

        uint32_t share = share_of(end - piece, n_threads);
        if (!atomic_compare_exchange_weak(&rounds->claimed, &piece, piece + share))
            continue;
        for (uint32_t i = 0; i < share; i++)
            work->do_piece(job, piece + i - rounds->round_start);
        if (atomic_fetch_add(&rounds->done, share) + share == end)
            lead(rounds, work, job);
    }
}
