#include "client/llama/crew.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define FINISHED ((uint32_t)1 << 31)

/* Longer than a piece takes, so that hits make no system call. */
#define SPIN (100 * MICROSECOND)
/* Longer than a read takes. Yielding leaves the core to the daemon, and resumes sooner than a sleep. */
#define YIELD (2 * MILLISECOND)

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_round(Crew *crew, uint32_t seen) {
    uint64_t start = now_ns();

    while (atomic_load_explicit(&crew->published, memory_order_relaxed) == seen) {
        uint64_t waited = now_ns() - start;

        if (waited < SPIN) {
            relax();
        } else if (waited < YIELD) {
            sched_yield();
        } else {
            crew->n_sleepers++;
            syscall(SYS_futex, &crew->published, FUTEX_WAIT_PRIVATE, seen, NULL);
            crew->n_sleepers--;
        }
    }
}

static void lead(Crew *crew, const CrewWork *work, void *job) {
    uint32_t n_pieces = work->plan_round(job);

    crew->round_start = crew->done;
    crew->published += n_pieces ? n_pieces : FINISHED;
    if (crew->n_sleepers)
        syscall(SYS_futex, &crew->published, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void crew_join(Crew *crew, const CrewWork *work, void *job) {
    if (!atomic_exchange(&crew->started, true))
        lead(crew, work, job);

    for (uint32_t end; !((end = crew->published) & FINISHED);) {
        uint32_t piece = crew->claimed;

        if (piece >= end) {
            await_round(crew, end);
        } else if (atomic_compare_exchange_weak(&crew->claimed, &piece, piece + 1)) {
            work->do_piece(job, piece - crew->round_start);
            if (++crew->done == end)
                lead(crew, work, job);
        }
    }
}
