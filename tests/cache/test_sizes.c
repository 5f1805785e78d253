/* When the arena takes memory, and which it gives back. */
#include "tests/cache/fixture.h"
#include "tests/support/unit.h"

static void use_all(Cache *cache, FakeModel *model, CacheClient *client, uint32_t group) {
    for (uint32_t expert = 0; expert < model->layout.groups[group].n_experts; expert++) {
        Step step = fixture_step(model, group, &expert, 1);

        fixture_serve(cache, client, &step);
    }
}

/* The two models take turns, so the one that is left must be cut out from all over the arena. */
static void memory_goes_from_wherever_the_unused_model_lies(void **state) {
    Cache *cache = fixture_cache(GIB, NULL);
    FakeShape shape = {8, 64, 3, 300 * KIB};
    FakeModel *used = fixture_model(cache, 1, shape), *left = fixture_model(cache, 2, shape);
    CacheClient *staying = fixture_client(used, &fixture_device),
                *leaving = fixture_client(left, &fixture_device);

    for (uint32_t group = 0; group < shape.n_groups; group++) {
        use_all(cache, left, leaving, group);
        use_all(cache, used, staying, group);
    }
    cache_client_free(leaving);
    cache_set_sizes(cache, (ArenaSizes){GIB, 540 * MIB});
    fixture_settle(cache);
    assert_int_equal(cache_stats(cache).committed, 540 * MIB);
    assert_int_equal(cache_model_stats(used->cached).resident_bytes, used->layout.bytes);

    /* No fragment that is left holds one of these, so the fragments must be joined up. */
    FakeModel *large = fixture_model(cache, 3, (FakeShape){1, 2, 1, 100 * MIB});
    CacheClient *third = fixture_client(large, &fixture_device);
    fixture_settle(cache);
    cache_commit_all(cache);
    use_all(cache, large, third, 0);
    assert_int_equal(cache_model_stats(large->cached).resident_bytes, 200 * MIB);

    cache_client_free(third);
    cache_client_free(staying);
    for (FakeModel **model = (FakeModel *[]){used, left, large, NULL}; *model; model++)
        cache_model_remove((*model)->cached);
    cache_free(cache);
}

/* Returns how many commits the request waited for. Memory comes only then. */
static size_t serve_with_late_memory(Cache *cache, CacheClient *client, const Step *step) {
    size_t n_commits = 0;

    cache_client_observe(client, step);
    assert_true(cache_request_begin(client, step));
    for (fixture_settle(cache); !cache_request_is_ready(client); fixture_settle(cache), n_commits++) {
        PageRange range;

        assert_int_equal(cache_needs(cache).memory, MEMORY_AWAITED);
        assert_true(cache_next_commit(cache, 4 * FIXTURE_HUGE_PAGE, &range));
        cache_pages_done(cache, &range, true);
    }
    cache_request_end(client);
    return n_commits;
}

static void nothing_is_evicted_while_the_arena_may_grow(void **state) {
    Cache *cache = cache_new(3 * GIB, FIXTURE_HUGE_PAGE, NULL, (CacheHooks){free, fixture_free_model});
    FakeModel *model = fixture_model(cache, 1, (FakeShape){1, 2048, 1, 2 * MIB});
    CacheClient *client = fixture_client(model, &fixture_device);
    size_t n_commits = 0;

    for (uint32_t expert = 0; expert < 2048; expert++) {
        Step step = fixture_step(model, 0, &expert, 1);

        n_commits += serve_with_late_memory(cache, client, &step);
        assert_true(!cache_stats(cache).evictions || cache_stats(cache).committed == 3 * GIB);
    }
    assert_int_equal(n_commits, 3 * GIB / (4 * FIXTURE_HUGE_PAGE));
    assert_true(cache_stats(cache).evictions > 0);
    assert_int_equal(cache_needs(cache).memory, MEMORY_UNWANTED);
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
}

/* Returns the committed bytes once no more memory is welcome. */
static uint64_t grow_at(Cache *cache, uint64_t now) {
    PageRange range;

    assert_false(cache_next_read(cache, now, &(CacheRead){0}));
    while (cache_needs(cache).memory && cache_next_commit(cache, FIXTURE_HUGE_PAGE, &range))
        cache_pages_done(cache, &range, true);
    return cache_stats(cache).committed;
}

static void a_resting_client_gets_the_memory_that_its_model_lacks(void **state) {
    Cache *cache = cache_new(8 * GIB, FIXTURE_HUGE_PAGE, NULL, (CacheHooks){free, fixture_free_model});
    FakeModel *model = fixture_model(cache, 1, (FakeShape){1, 2048, 1, 2 * MIB});
    CacheClient *client = fixture_client(model, &fixture_device);
    Step step = fixture_step(model, 0, &(uint32_t){0}, 1);

    assert_int_equal(grow_at(cache, SECOND), 0);
    cache_client_observe(client, &step);
    serve_with_late_memory(cache, client, &step);
    assert_in_range(grow_at(cache, MILLISECOND), GIB, GIB + 16 * MIB);
    assert_in_range(cache_needs(cache).again_at, 100 * MILLISECOND, SECOND);
    assert_in_range(grow_at(cache, cache_needs(cache).again_at), 4 * GIB, 4 * GIB + 16 * MIB);
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
}

static void a_commit_that_is_under_way_does_not_outlast_a_trim(void **state) {
    Cache *cache = cache_new(GIB, FIXTURE_HUGE_PAGE, NULL, (CacheHooks){free, fixture_free_model});
    PageRange range;

    assert_true(cache_next_commit(cache, 8 * MIB, &range));
    cache_trim(cache);
    fixture_settle(cache);
    cache_pages_done(cache, &range, true);
    fixture_settle(cache);
    assert_int_equal(cache_stats(cache).committed, 0);
    cache_free(cache);
}

RUN_TESTS(TEST(memory_goes_from_wherever_the_unused_model_lies),
          TEST(nothing_is_evicted_while_the_arena_may_grow),
          TEST(a_resting_client_gets_the_memory_that_its_model_lacks),
          TEST(a_commit_that_is_under_way_does_not_outlast_a_trim))
