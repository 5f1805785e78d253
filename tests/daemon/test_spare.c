/* The spare memory of a made-up machine with a made-up clock. */
#include "base/clock.h"
#include "base/macros.h"
#include "daemon/memory/spare.h"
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

RUN_TESTS(TEST(it_leaves_no_more_than_the_headroom_and_ignores_jitter),
          TEST(it_keeps_ahead_of_a_fast_program_and_rises_afterwards),
          TEST(it_stops_following_a_program_that_comes_and_goes),
          TEST(mapped_page_cache_and_small_pages_are_not_given_away),
          TEST(it_gives_way_to_swapping_and_tries_again_ever_more_rarely),
          TEST(old_swapping_and_that_of_other_limits_cost_nothing))
