#include <stdatomic.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/pool.h"
#include "tests/support/unit.h"

#define MOST_PIECES 150
#define MOST_THREADS 9

/* Plain memory, so that ThreadSanitizer sees any missing order between jobs. */
typedef struct {
    uint32_t times_done[MOST_PIECES], by_thread[MOST_THREADS];
    bool is_slow;
} Tally;

static void count_piece(const void *job, size_t piece, unsigned thread) {
    Tally *tally = (Tally *)job;

    /* This is long enough for the caller to fall asleep. */
    if (tally->is_slow && thread)
        usleep(2000);
    tally->times_done[piece]++;
    tally->by_thread[thread]++;
}

static bool does_each_piece_once(Pool *pool, unsigned n_threads, size_t n_pieces, bool is_slow) {
    Tally tally = {.is_slow = is_slow};
    size_t n_wrong = 0, n_done = 0;

    pool_share(pool, count_piece, &tally, n_pieces);
    for (size_t i = 0; i < MOST_PIECES; i++)
        n_wrong += tally.times_done[i] != (i < n_pieces);
    for (unsigned thread = 0; thread < n_threads; thread++)
        n_done += tally.by_thread[thread];
    return !n_wrong && n_done == n_pieces;
}

static void a_job_returns_when_each_piece_is_done_once(void **state) {
    uint64_t seed = 1;

    for (unsigned n_threads = 1; n_threads <= MOST_THREADS; n_threads += 2) {
        Pool *pool;

        assert_int_equal(pool_new("test", n_threads, &pool), 0);
        for (int job = 0; job < 2000; job++)
            assert_true(
                does_each_piece_once(pool, n_threads, random_below(&seed, MOST_PIECES), job % 50 == 0));
        pool_free(pool);
    }
}

/* No piece ends before all have begun, so each needs a thread of its own. */
static void meet(const void *job, size_t piece, unsigned thread) {
    atomic_uint *n_arrived = (atomic_uint *)job;

    for (++*n_arrived; *n_arrived < MOST_THREADS;)
        usleep(100);
}

static void sleeping_helpers_wake_for_a_job(void **state) {
    atomic_uint n_arrived = 0;
    Pool *pool;

    assert_int_equal(pool_new("test", MOST_THREADS, &pool), 0);
    usleep(20000);
    pool_share(pool, meet, &n_arrived, MOST_THREADS);
    assert_int_equal(n_arrived, MOST_THREADS);
    pool_free(pool);
}

/* A child of fork() has none of the helpers. */
static void the_caller_does_not_wait_for_absent_helpers(void **state) {
    Pool *pool;
    int status = -1;

    assert_int_equal(pool_new("test", MOST_THREADS, &pool), 0);

    pid_t child = fork();
    if (child == 0)
        _exit(!does_each_piece_once(pool, 1, MOST_PIECES, false));
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    pool_free(pool);
}

RUN_TESTS(TEST(a_job_returns_when_each_piece_is_done_once), TEST(sleeping_helpers_wake_for_a_job),
          TEST(the_caller_does_not_wait_for_absent_helpers))
