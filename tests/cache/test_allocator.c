/* The allocator's search for the cheapest blocks to evict. */
#include "cache/allocator.h"

#include "base/macros.h"
#include "cache/cache.h"
#include "tests/support/unit.h"

static void fill_with_memory(Allocator *allocator, uint64_t size) {
    assert_true(allocator_init(allocator, size));
    allocator_settle(allocator, allocator_begin_change(allocator, TAILQ_FIRST(&allocator->blocks), 0, size),
                     BLOCK_HOLE);
}

static float counted_price(void *owner, void *n_calls) {
    ++*(size_t *)n_calls;
    return *(const float *)owner;
}

static void short_searches_add_up_to_a_whole_one(void **state) {
    static float prices[4096];
    const size_t cheapest = 100, next_cheapest = 3000;
    Allocator allocator;
    Block *found = NULL;
    uint64_t searched = 0;

    fill_with_memory(&allocator, N_ELEMENTS(prices) * READ_UNIT);
    for (size_t i = 0; i < N_ELEMENTS(prices); i++) {
        prices[i] = i == cheapest ? 1 : i == next_cheapest ? 2 : 3;
        assert_non_null(allocator_take(&allocator, READ_UNIT, &prices[i]));
    }
    for (size_t i = 0; i < N_ELEMENTS(prices) / 16; i++) {
        size_t n_calls = 0;

        found = allocator_find_run(&allocator, READ_UNIT, counted_price, &n_calls, &searched);
        assert_in_range(n_calls, 16, 64);
    }
    assert_int_equal(found->offset, cheapest * READ_UNIT);
    prices[cheapest] = -1;
    found = allocator_find_run(&allocator, READ_UNIT, counted_price, &(size_t){0}, &searched);
    assert_int_equal(found->offset, next_cheapest * READ_UNIT);
    allocator_deinit(&allocator);
}

static void a_search_past_many_blocks_that_must_stay_is_done_in_steps(void **state) {
    static float must_stay = -1, evictable = 1;
    const size_t n_blocks = 50000;
    Allocator allocator;
    Block *found = NULL;

    fill_with_memory(&allocator, n_blocks * READ_UNIT);
    for (size_t i = 1; i <= n_blocks; i++)
        assert_non_null(allocator_take(&allocator, READ_UNIT, i < n_blocks ? &must_stay : &evictable));
    for (uint64_t searched = 0; !found;) {
        size_t n_calls = 0;

        assert_true(searched < n_blocks);
        found = allocator_find_run(&allocator, READ_UNIT, counted_price, &n_calls, &searched);
        assert_in_range(n_calls, 1, n_blocks / 8);
    }
    assert_ptr_equal(found->owner, &evictable);
    allocator_deinit(&allocator);
}

RUN_TESTS(TEST(short_searches_add_up_to_a_whole_one),
          TEST(a_search_past_many_blocks_that_must_stay_is_done_in_steps))
