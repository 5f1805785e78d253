/* Spare memory, on a made-up machine with a made-up clock, and the choice of the memory to give back. */
#include "base/clock.h"
#include "daemon/memory/spare.h"
#include "tests/cache/fixture.h"
#include "tests/support/unit.h"

/* Its arena always fills the spare memory. */
typedef struct {
    uint64_t total, others, now, n_changes, n_polls;
    SpareMemory spare;
} Machine;

/* Returns the least that was ever free. Other programs grow by `rate` bytes a second. */
static int64_t run_for(Machine *m, uint64_t time, uint64_t rate) {
    int64_t least = INT64_MAX;

    for (uint64_t end = m->now + time; m->now < end; m->n_polls++) {
        uint64_t before = m->spare.bytes;
        int64_t left = (int64_t)(m->total - m->others - before);
        MemorySample sample = memory_sample(&(Memory){m->total, (uint64_t)MAX(left, 0)}, before, 0, 0);

        spare_update(&m->spare, &sample, m->now);

        uint64_t interval = spare_interval(&m->spare, &sample, 2);
        least = MIN(least, left);
        m->n_changes += m->spare.bytes != before;
        m->others += rate / KIB * interval / SECOND * KIB;
        m->now += interval;
    }
    return least;
}

static void it_leaves_no_more_than_the_headroom_and_ignores_jitter(void **state) {
    for (uint64_t total = GIB; total <= 64 * GIB; total *= 4) {
        Machine m = {total, 300 * MIB, SECOND};
        uint64_t headroom = MAX(192 * MIB, total / 20);

        run_for(&m, 5 * SECOND, 0);
        m.n_changes = m.n_polls = 0;
        for (uint64_t i = 0; i < 60; i++) {
            m.others = (292 + i % 2 * 16) * MIB;
            assert_in_range(run_for(&m, SECOND, 0), headroom * 3 / 4, headroom);
        }
        assert_int_equal(m.n_changes, 0);
        assert_true(m.n_polls <= 60 * 100);
    }
}

static void it_keeps_ahead_of_a_fast_program_and_rises_afterwards(void **state) {
    Machine m = {12 * GIB, 300 * MIB, SECOND};

    run_for(&m, 5 * SECOND, 0);

    uint64_t full = m.spare.bytes;
    assert_true(run_for(&m, 400 * MILLISECOND, 20 * GIB) > (int64_t)(256 * MIB));
    m.others = 300 * MIB;
    run_for(&m, SECOND, 0);
    assert_true(m.spare.bytes < full / 2);
    run_for(&m, 4 * SECOND, 0);
    assert_int_equal(m.spare.bytes, full);
}

static void it_stops_following_a_program_that_comes_and_goes(void **state) {
    Machine m = {4 * GIB, 0, SECOND};

    for (int i = 0; i < 40; i++) {
        m.n_changes = i == 10 ? 0 : m.n_changes;
        m.others = 300 * MIB;
        run_for(&m, 6 * SECOND, 0);
        m.others = 400 * MIB;
        run_for(&m, SECOND, 0);
    }
    assert_int_equal(m.n_changes, 0);
}

static void mapped_page_cache_and_small_pages_are_not_given_away(void **state) {
    Memory memory = {4 * GIB, GIB, .cache = 800 * MIB, .mapped = 2 * GIB + 300 * MIB, .shared = 2 * GIB};

    assert_int_equal(memory_sample(&memory, 2 * GIB, 0, 0).free, GIB - 300 * MIB);
    /* Files on tmpfs are shared memory that nobody maps. */
    memory.shared += GIB;
    memory.active_cache = 500 * MIB;
    assert_int_equal(memory_sample(&memory, 2 * GIB, 0, 0).free, GIB - 300 * MIB);
    assert_true(memory_sample(&memory, 2 * GIB, 2 * GIB, 0).headroom >
                3 * memory_sample(&memory, 2 * GIB, 0, 0).headroom);
}

/* A program rereads `wanted` bytes of files. While they do not fit, the kernel swaps at 100 MiB a second. */
typedef struct {
    Memory memory;
    SwapGuard guard;
    SpareMemory spare;
    uint64_t now;
} Swapper;

static void reread_for(Swapper *s, uint64_t time, uint64_t wanted) {
    for (uint64_t end = s->now + time; s->now < end; s->now += 10 * MILLISECOND) {
        Memory *memory = &s->memory;

        memory->available = memory->total / 2 + memory->swapped - s->spare.bytes;
        memory->cache = MIN(memory->available, MAX(wanted, memory->cache));
        memory->unused = memory->available - memory->cache;
        memory->swapped += memory->cache < wanted ? MIB : 0;
        swap_guard_update(&s->guard, memory, s->now);

        MemorySample sample = memory_sample(memory, s->spare.bytes, 0, s->guard.withheld);
        spare_update(&s->spare, &sample, s->now);
    }
}

static void it_gives_way_to_swapping_and_tries_again_ever_more_rarely(void **state) {
    Swapper s = {{8 * GIB}, .now = SECOND};

    reread_for(&s, 10 * SECOND, 0);

    uint64_t full = s.spare.bytes;
    reread_for(&s, 30 * SECOND, 2 * GIB);
    assert_in_range(s.spare.bytes, GIB, 2 * GIB + s.memory.swapped);

    uint64_t first = s.memory.swapped;
    assert_in_range(first, 1, 2 * GIB / 16);
    reread_for(&s, 3600 * SECOND, 2 * GIB);
    assert_in_range(s.memory.swapped, 2 * first, 7 * first);
    reread_for(&s, 3700 * SECOND, 0);
    assert_true(s.spare.bytes >= full);
}

static void old_swapping_and_that_of_other_limits_cost_nothing(void **state) {
    Memory memory = {8 * GIB, 4 * GIB, .cache = 4 * GIB, .swapped = GIB};
    SwapGuard guard = {0};

    swap_guard_update(&guard, &memory, SECOND);
    memory.unused = GIB;
    memory.swapped += GIB;
    swap_guard_update(&guard, &memory, 2 * SECOND);
    assert_int_equal(guard.withheld, 0);
}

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
    assert_int_equal(cache_stats(cache).capacity, 540 * MIB);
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
        assert_true(!cache_stats(cache).evictions || cache_stats(cache).capacity == 3 * GIB);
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
    return cache_stats(cache).capacity;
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
    assert_int_equal(cache_stats(cache).capacity, 0);
    cache_free(cache);
}

RUN_TESTS(TEST(it_leaves_no_more_than_the_headroom_and_ignores_jitter),
          TEST(it_keeps_ahead_of_a_fast_program_and_rises_afterwards),
          TEST(it_stops_following_a_program_that_comes_and_goes),
          TEST(mapped_page_cache_and_small_pages_are_not_given_away),
          TEST(it_gives_way_to_swapping_and_tries_again_ever_more_rarely),
          TEST(old_swapping_and_that_of_other_limits_cost_nothing),
          TEST(memory_goes_from_wherever_the_unused_model_lies),
          TEST(nothing_is_evicted_while_the_arena_may_grow),
          TEST(a_resting_client_gets_the_memory_that_its_model_lacks),
          TEST(a_commit_that_is_under_way_does_not_outlast_a_trim))
