#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

#include "client/llama/compute/rounds.h"
#include "tests/support/unit.h"

#define ROUNDS 200
#define MOST_CHUNKS 150

/* Plain memory, so that ThreadSanitizer sees any missing order between rounds. */
typedef struct {
    Rounds rounds;
    uint64_t seed;
    int n_threads;
    atomic_int n_joined;
    uint32_t n_rounds, n_chunks, n_faults;
    uint32_t times_done[MOST_CHUNKS];
} Exercise;

static uint32_t plan_round(void *userdata) {
    Exercise *job = userdata;

    for (uint32_t i = 0; i < MOST_CHUNKS; i++) {
        job->n_faults += job->times_done[i] != (i < job->n_chunks);
        job->times_done[i] = 0;
    }
    /* Long enough for the others to fall asleep. */
    if (job->n_rounds % 100 == 50)
        usleep(10000);
    job->n_chunks = job->n_rounds++ < ROUNDS ? 1 + random_below(&job->seed, MOST_CHUNKS) : 0;
    return job->n_chunks;
}

static void do_chunk(void *job, uint32_t chunk) {
    ((Exercise *)job)->times_done[chunk]++;
}

static void *join(void *userdata) {
    Exercise *job = userdata;

    rounds_join(&job->rounds, &(RoundsWork){plan_round, do_chunk}, job, job->n_joined++, job->n_threads);
    return NULL;
}

/* The jobs share their lanes, and in some of them not every thread arrives. */
static void each_chunk_is_done_once_before_the_next_round(void **state) {
    static const int arriving[] = {1, 8, 2, 70, 3, 1, 64}, expected[] = {1, 8, 2, 70, 64, 3, 64};
    static Lanes lanes;
    pthread_t threads[70];

    for (size_t j = 0; j < N_ELEMENTS(arriving); j++) {
        Exercise job = {{&lanes}, .seed = j + 1, .n_threads = expected[j]};

        for (int i = 0; i < arriving[j]; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, join, &job), 0);
        for (int i = 0; i < arriving[j]; i++)
            pthread_join(threads[i], NULL);
        assert_int_equal(job.n_rounds, ROUNDS + 1);
        assert_int_equal(job.n_faults, 0);
    }
}

RUN_TESTS(TEST(each_chunk_is_done_once_before_the_next_round))
