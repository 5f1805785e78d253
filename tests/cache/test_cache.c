/* What the real cache keeps in its arena, in chosen cases. */
#include <sys/mman.h>

#include "base/bitmap.h"
#include "cache/objects.h"
#include "tests/cache/fixture.h"
#include "tests/support/unit.h"

static char *map_arena(uint64_t size) {
    char *arena =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    assert_true(arena != MAP_FAILED);
    return arena;
}

static double fill_after_use(Cache *cache, FakeModel *model, uint64_t *seed) {
    CacheClient *client = fixture_client(model, &fixture_device);
    uint32_t experts[6], n_groups = (uint32_t)model->layout.n_groups;

    for (uint32_t visit = 0; visit < 12 * n_groups; visit++) {
        Step step = fixture_random_step(model, visit % n_groups, N_ELEMENTS(experts), experts, seed);

        fixture_serve(cache, client, &step);
    }
    cache_client_free(client);
    return (double)cache_stats(cache).resident_bytes / (double)cache_stats(cache).size;
}

static void a_full_arena_is_nearly_all_experts(void **state) {
    char *arena = map_arena(GIB);
    Cache *cache = fixture_cache(GIB, arena);
    uint64_t seed = 1, pins[48 * 128 / 64] = {0};

    /* The slices are like IQ4_XS to Q6_K of 2048 x 512, and larger and smaller ones. */
    FakeModel *models[] = {fixture_model(cache, 1, (FakeShape){48, 128, 3, 557056, 303104}),
                           fixture_model(cache, 2, (FakeShape){24, 64, 3, 1622016, 1400000}),
                           fixture_model(cache, 3, (FakeShape){96, 128, 3, 221184, 120000})};
    double fill = fill_after_use(cache, models[0], &seed);
    print_message("fill: %.3f\n", fill);
    assert_true(fill >= 0.94);

    for (uint32_t expert = 0; cache_stats(cache).pinned_blocks < GIB / 8; expert += 3)
        if (cache_model_usage(models[0]->cached, expert).n_resident == 3) {
            bitmap_add(pins, expert);
            cache_model_pin(models[0]->cached, pins);
        }
    fixture_settle(cache);
    for (size_t turn = 1; turn <= 12; turn++) {
        fill = fill_after_use(cache, models[turn % 3], &seed);
        print_message("fill with pins, after %zu switches: %.3f\n", turn, fill);
        assert_true(fill >= 0.90);
    }
    for (size_t m = 0; m < N_ELEMENTS(models); m++)
        cache_model_remove(models[m]->cached);
    cache_free(cache);
    munmap(arena, GIB);
}

/* The slices are larger than one turn copies, and of several sizes, so that some slide and overlap. */
static void large_pins_keep_their_bytes_as_they_move(void **state) {
    char *arena = map_arena(256 * MIB);
    Cache *cache = fixture_cache(256 * MIB, arena);
    FakeModel *model = fixture_model(cache, 1, (FakeShape){8, 4, 1, 3 * MIB, 3 * MIB});
    CacheClient *client = fixture_client(model, &fixture_device);
    uint64_t pins = UINT32_MAX, generation, offset;

    cache_model_pin(model->cached, &pins);
    fixture_settle(cache);
    for (uint32_t i = 0; i < 32; i++) {
        assert_true(directory_look_up(&model->directory[i], &generation, &offset));
        for (uint64_t at = 0; at < model->layout.extents[i].length; at += READ_UNIT)
            arena[offset + at] = (char)(i + at / READ_UNIT);
    }
    pins &= 0xEDEDEDED;
    cache_model_pin(model->cached, &pins);

    uint64_t size =
        align_up(cache_stats(cache).pinned_blocks + 4 * model->layout.largest_block, FIXTURE_HUGE_PAGE);
    cache_set_sizes(cache, (ArenaSizes){size, size});
    do {
        uint64_t before = cache_stats(cache).compacted_bytes;

        cache_work(cache);
        assert_true(cache_is_sane(cache));
        assert_in_range(cache_stats(cache).compacted_bytes - before, 0, 3 * MIB);
    } while (cache_needs(cache).another_turn);

    assert_true(cache_stats(cache).compacted_bytes > 0 &&
                cache_stats(cache).committed == cache_stats(cache).size);
    while (pins) {
        uint32_t i = bitmap_pop(&pins, 0);

        assert_true(directory_look_up(&model->directory[i], &generation, &offset));
        for (uint64_t at = 0; at < model->layout.extents[i].length; at += READ_UNIT)
            assert_int_equal(arena[offset + at], (char)(i + at / READ_UNIT));
    }
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
    munmap(arena, 256 * MIB);
}

static void a_request_holds_only_a_window_of_its_slices(void **state) {
    static uint32_t experts[5000];
    Cache *cache = fixture_cache(GIB, NULL);
    FakeModel *model = fixture_model(cache, 1, (FakeShape){1, N_ELEMENTS(experts), 2, 100});
    CacheClient *client = fixture_client(model, &fixture_device);
    Step step = fixture_step(model, 0, experts, N_ELEMENTS(experts));
    uint64_t generation, offset;

    for (uint32_t i = 0; i < N_ELEMENTS(experts); i++)
        experts[i] = N_ELEMENTS(experts) - 1 - i;
    assert_true(cache_request_begin(client, &step));
    for (uint32_t stage = 0; stage < 2; stage++)
        for (uint32_t i = 0; i < N_ELEMENTS(experts); i++) {
            const DirectoryEntry *entry = &model->directory[stage * N_ELEMENTS(experts) + experts[i]];

            assert_int_equal(cache_request_advance(client, stage, NULL, 0), 0);
            if (!directory_look_up(entry, &generation, &offset)) {
                assert_false(cache_request_is_ready(client));
                fixture_settle(cache);
                assert_int_equal(cache_request_status(client).held_blocks,
                                 MIN(REQUEST_WINDOW, (2 - stage) * N_ELEMENTS(experts) - i) *
                                     block_size_of(100));
            }
            assert_true(directory_look_up(entry, &generation, &offset));
            assert_int_equal(cache_request_advance(client, stage, &i, 1), 0);
        }
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
}

RUN_TESTS(TEST(a_full_arena_is_nearly_all_experts), TEST(large_pins_keep_their_bytes_as_they_move),
          TEST(a_request_holds_only_a_window_of_its_slices))
