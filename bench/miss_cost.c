/* The processor time that the daemon's cache spends on a miss, by the number of resident slices. The model is
 * the same in each run, so that only the arena's size differs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "tests/unit/fixture.h"

#define GROUPS 520
#define EXPERTS 256
#define TOP_K 8
#define SLICE_BYTES 600000
#define ROUNDS 3
#define MISSES_TIMED 50000

static double nanoseconds_per_miss(uint64_t n_resident) {
    uint64_t seed = 1, start = 0, n_misses = 0;
    uint32_t experts[TOP_K];
    Cache cache;

    cache_init(&cache, n_resident * SLICE_BYTES);
    allocator_grow(&cache.store.allocator, cache.budget);

    Model *model = fixture_add_model(&cache, 1, GROUPS, EXPERTS, 3, SLICE_BYTES * 3 / 4, SLICE_BYTES / 2);
    CacheClient *client = cache_client_new(model);
    for (uint32_t visit = 0; n_misses < MISSES_TIMED; visit++) {
        Step step = fixture_random_step(model, visit % GROUPS, TOP_K, experts, &seed);

        /* From when the arena is full and has been turned over once. */
        if (!start && cache.store.evictions > n_resident)
            start = now_ns();
        n_misses += start ? cache_client_count_absent(client, &step) : 0;
        fixture_serve(&cache, client, &step);
    }

    double cost = (double)(now_ns() - start) / (double)n_misses;
    cache_client_free(&cache, client);
    fixture_remove_model(&cache, model);
    cache_deinit(&cache);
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
