/* The choice of threads, on simulated machines whose batches vary by a tenth either way. */
#include <math.h>

#include "base/macros.h"
#include "client/llama/compute/thread_count.h"
#include "tests/support/unit.h"

/* With more threads than free cores, a batch takes so many times as long. */
#define CROWDED 20

typedef struct {
    int most;
    int best; /* Beyond this count, more threads only cost time. */
    double free_cores;
    uint64_t seed;
    ThreadCount choice;
} Machine;

static double time_with(const Machine *machine, int n_threads) {
    double room = fmax(machine->free_cores, 1);

    if (n_threads > room)
        return CROWDED / fmin(room, machine->best);
    return n_threads <= machine->best ? 1.0 / n_threads : (double)n_threads / machine->best / machine->best;
}

/* Returns their speed, as a share of the best fixed count's. */
static double run_batches(Machine *machine, int n_batches) {
    double least = INFINITY, total = 0;

    for (int n = 1; n <= machine->most; n++)
        least = fmin(least, time_with(machine, n));
    for (int i = 0; i < n_batches; i++) {
        double seen = fmax(machine->free_cores - random_below(&machine->seed, 100) / 1000.0, 0);
        int n = thread_count_choose(&machine->choice, machine->most, seen, 1);

        assert_in_range(n, 1, machine->most);
        total += time_with(machine, n);
        thread_count_note(
            &machine->choice, n, 1,
            (uint64_t)(time_with(machine, n) * 1e6 * (900 + random_below(&machine->seed, 200))));
    }
    return least * n_batches / total;
}

static void an_idle_machine_loses_little_to_trials(void **state) {
    for (int n = 1; n <= 64; n++)
        assert_true(run_batches(&(Machine){n, n, n, (uint64_t)n}, 2000) > 0.96);
}

static void the_count_follows_the_free_cores_at_once(void **state) {
    for (int n = 2; n <= 64; n *= 2) {
        Machine machine = {n, n, n, (uint64_t)n};

        for (int turn = 0; turn < 40; turn++) {
            machine.free_cores = turn % 2 ? n : (int)random_below(&machine.seed, (uint64_t)n);
            assert_true(run_batches(&machine, 50) > 0.85);
        }
    }
}

static void threads_that_do_not_help_are_left_idle(void **state) {
    for (int n = 2; n <= 64; n *= 2) {
        Machine machine = {n, n / 2, n, (uint64_t)n};

        run_batches(&machine, 500);
        assert_true(run_batches(&machine, 2000) > 0.85);
    }
}

static void threads_come_back_once_they_help_again(void **state) {
    for (int n = 2; n <= 64; n *= 2) {
        Machine machine = {n, n / 2, n, (uint64_t)n};

        run_batches(&machine, 1000);
        machine.best = n;
        run_batches(&machine, 1000);
        assert_true(run_batches(&machine, 1000) > 0.85);
    }
}

static void the_users_count_is_the_most(void **state) {
    Machine machine = {8, 8, 16, 1};

    run_batches(&machine, 100);
    machine.most = 3;
    assert_true(run_batches(&machine, 1000) > 0.96);
}

RUN_TESTS(TEST(an_idle_machine_loses_little_to_trials), TEST(the_count_follows_the_free_cores_at_once),
          TEST(threads_that_do_not_help_are_left_idle), TEST(threads_come_back_once_they_help_again),
          TEST(the_users_count_is_the_most))
