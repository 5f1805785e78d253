/* The processor time that the daemon's cache spends on a miss, by the number of resident slices. The model is
 * the same in each run, so that only the arena's size differs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "tests/cache/fixture.h"

#define GROUPS 520
#define EXPERTS 256
#define TOP_K 8
#define SLICE_BYTES 600000
#define ROUNDS 3
#define MISSES_TIMED 50000

static double nanoseconds_per_miss(uint64_t n_resident) {
    uint64_t seed = 1, start = 0, n_misses = 0;
    uint32_t experts[TOP_K];
    Cache *cache = fixture_cache(n_resident * SLICE_BYTES, NULL);
    FakeModel *model =
        fixture_model(cache, 1, (FakeShape){GROUPS, EXPERTS, 3, SLICE_BYTES * 3 / 4, SLICE_BYTES / 2});
    CacheClient *client = fixture_client(model, &fixture_device);

    for (uint32_t visit = 0; n_misses < MISSES_TIMED; visit++) {
        Step step = fixture_random_step(model, visit % GROUPS, TOP_K, experts, &seed);

        /* The clock starts when the arena is full and has been turned over once. */
        if (!start && cache_stats(cache).evictions > n_resident)
            start = now_ns();
        for (size_t i = 0; start && i < TOP_K; i++)
            n_misses += cache_client_misses(client, &step, i);
        fixture_serve(cache, client, &step);
    }

    double cost = (double)(now_ns() - start) / (double)n_misses;
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
    return cost;
}

int main(void) {
    for (int round = 0; round < ROUNDS; round++) {
        double small = nanoseconds_per_miss(1000), large = nanoseconds_per_miss(100000);

        printf("1,000 slices: %.0f ns a miss; 100,000 slices: %.0f ns; ratio %.2f\n", small, large,
               large / small);
    }
    return 0;
}
