/* The order of reads, and the sizing of a device's window. Time is simulated, so nothing here is timed. */
#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "daemon/io/meter.h"
#include "tests/cache/fixture.h"
#include "tests/support/unit.h"

#define PIECE (64 * KIB)
#define EXPERTS 64
#define N_CLIENTS 4
#define MOST_IN_FLIGHT 256
/* With the 32 bytes before a fake model's first slice, such a slice still reads as whole pieces. */
#define BYTES_OF(n_pieces) ((n_pieces)*PIECE - READ_UNIT)

static const ReadLimits disk = {16 * PIECE, PIECE}, other_disk = {16 * PIECE, PIECE};

/* Each client has a model of its own. */
typedef struct {
    Cache *cache;
    uint64_t now;
    FakeModel *models[N_CLIENTS];
    CacheClient *clients[N_CLIENTS];
    size_t n_clients;
    CacheRead reads[MOST_IN_FLIGHT]; /* in flight, the oldest first */
    size_t n_reads;
    uint32_t experts[EXPERTS]; /* each is its own index */
} Bench;

static Bench *bench_new(uint64_t size) {
    Bench *b = calloc(1, sizeof(*b));

    assert_non_null(b);
    b->cache = fixture_cache(size, NULL);
    b->now = SECOND;
    for (uint32_t i = 0; i < EXPERTS; i++)
        b->experts[i] = i;
    return b;
}

static size_t add_client(Bench *b, const ReadLimits *device, uint32_t n_parts, uint32_t slice_bytes) {
    size_t c = b->n_clients++;

    b->models[c] = fixture_model(b->cache, c, (FakeShape){2, EXPERTS, n_parts, slice_bytes});
    b->clients[c] = fixture_client(b->models[c], device);
    return c;
}

static void ask(Bench *b, size_t c, uint32_t group, uint32_t first, size_t n) {
    Step step = fixture_step(b->models[c], group, b->experts + first, n);

    assert_true(cache_request_begin(b->clients[c], &step));
}

/* The policy hears of this step, unlike those of ask(). */
static void decide(Bench *b, size_t c, uint32_t group, uint32_t first, size_t n) {
    Step step = fixture_step(b->models[c], group, b->experts + first, n);

    cache_client_observe(b->clients[c], &step);
    ask(b, c, group, first, n);
}

/* A `chance` of 0 is for read-ahead that is certain. */
static void prefetch(Bench *b, size_t c, uint32_t group, uint32_t first, size_t n, float chance) {
    Step step = fixture_step(b->models[c], group, b->experts + first, n);
    float chances[EXPERTS];

    for (size_t i = 0; i < n; i++)
        chances[i] = chance;
    cache_client_prefetch(b->clients[c], &step, chance > 0 ? chances : NULL);
}

static void guess(Bench *b, size_t c, uint32_t group, uint32_t first, size_t n) {
    prefetch(b, c, group, first, n, 0.9F);
}

static ExpertUsage usage_of(const Bench *b, size_t c, uint32_t group, uint32_t expert) {
    return cache_model_usage(b->models[c]->cached, group * EXPERTS + expert);
}

static void load(Bench *b, size_t c, uint32_t n, bool asked) {
    LoadPlan plan = {calloc(n, sizeof(uint32_t)), n, n * b->models[c]->layout.experts[0].bytes,
                     calloc(b->models[c]->layout.n_experts, sizeof(float))};

    assert_true(plan.experts && plan.shares);
    for (uint32_t i = 0; i < n; i++)
        plan.experts[i] = i;
    cache_model_load(b->models[c]->cached, plan, asked);
}

/* Starts all that the cache allows, and returns how many pieces that is. */
static size_t start(Bench *b) {
    size_t before = b->n_reads;

    do {
        cache_work(b->cache);
        while (cache_next_read(b->cache, b->now, &b->reads[b->n_reads]))
            assert_true(++b->n_reads < MOST_IN_FLIGHT);
    } while (cache_needs(b->cache).another_turn);
    return b->n_reads - before;
}

static CacheRead finish(Bench *b, size_t index) {
    CacheRead read = b->reads[index];

    memmove(b->reads + index, b->reads + index + 1, (--b->n_reads - index) * sizeof(read));
    cache_read_done(b->cache, &read, 0, b->now);
    return read;
}

static void finish_all(Bench *b) {
    while (b->n_reads)
        finish(b, 0);
}

static void bench_free(Bench *b) {
    finish_all(b);
    assert_true(cache_is_sane(b->cache));
    for (size_t c = 0; c < b->n_clients; c++) {
        cache_client_free(b->clients[c]);
        cache_model_remove(b->models[c]->cached);
    }
    cache_free(b->cache);
    free(b);
}

static void a_large_slice_fills_the_window_in_pieces_and_is_published_whole(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(40));

    ask(b, c, 0, 0, 1);
    assert_int_equal(start(b), 16);
    for (uint64_t i = 0; i < 40; i++) {
        assert_false(cache_request_is_ready(b->clients[c]));

        CacheRead read = finish(b, 0);
        assert_int_equal(read.file_offset, i * PIECE);
        assert_int_equal(read.length, PIECE);
        assert_int_equal(read.starts_slice, i == 0);
        assert_int_equal(start(b), i < 24);
    }
    assert_true(cache_request_is_ready(b->clients[c]));
    bench_free(b);
}

static void the_classes_go_in_order(void **state) {
    static const ReadLimits one_at_a_time = {PIECE, PIECE};
    static const ReadClass expected[] = {READ_DEMAND, READ_DEMAND, READ_AHEAD,     READ_AHEAD,
                                         READ_GUESS,  READ_GUESS,  READ_BACKGROUND};
    Bench *b = bench_new(GIB);

    load(b, add_client(b, &one_at_a_time, 1, BYTES_OF(1)), 1, true);
    guess(b, add_client(b, &one_at_a_time, 1, BYTES_OF(1)), 0, 0, 1);
    guess(b, 1, 1, 0, 2);
    ask(b, add_client(b, &one_at_a_time, 2, BYTES_OF(1)), 0, 0, 2);
    for (size_t i = 0; i < N_ELEMENTS(expected); i++) {
        assert_int_equal(start(b), 1);
        assert_int_equal(finish(b, 0).class, expected[i]);
    }
    assert_int_equal(start(b), 0);
    bench_free(b);
}

static void reads_that_can_wait_leave_most_of_the_window_for_demand(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    guess(b, c, 1, 0, EXPERTS);
    assert_int_equal(start(b), 4);
    ask(b, c, 0, 0, EXPERTS);
    assert_int_equal(start(b), 12);
    assert_int_equal(b->reads[4].class, READ_DEMAND);
    bench_free(b);
}

static void guesses_wait_until_the_certain_reads_have_ended(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    ask(b, c, 0, 0, 1);
    guess(b, c, 1, 0, 2);
    assert_int_equal(start(b), 1);
    assert_int_equal(finish(b, 0).class, READ_DEMAND);
    assert_int_equal(start(b), 2);
    bench_free(b);
}

static void a_whole_request_is_read_a_stage_at_a_time_with_no_word_from_its_client(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 3, BYTES_OF(1));

    ask(b, c, 1, 0, 3);
    cache_request_lease_whole(b->clients[c]);
    for (int n = 9; n > 0; n--) {
        assert_int_equal(start(b), n == 9 || n == 7 || n == 4 ? 3 : 0);
        assert_int_equal(cache_request_awaited(b->clients[c]), n);
        assert_int_equal(finish(b, 0).class, READ_DEMAND);
    }
    assert_int_equal(cache_request_awaited(b->clients[c]), 0);
    bench_free(b);
}

static void a_whole_request_is_broken_up_when_anyone_lacks_room(void **state) {
    Bench *b = bench_new(6 * block_size_of(BYTES_OF(1)));
    size_t c = add_client(b, &disk, 3, BYTES_OF(1)), other = add_client(b, &disk, 1, BYTES_OF(1));

    ask(b, c, 0, 0, 2);
    cache_request_lease_whole(b->clients[c]);
    fixture_settle(b->cache);
    assert_int_equal(cache_request_awaited(b->clients[c]), 0);
    ask(b, other, 0, 0, 1);
    fixture_settle(b->cache);
    assert_int_equal(cache_request_awaited(b->clients[c]), -1);
    assert_int_equal(usage_of(b, other, 0, 0).n_resident, 1);
    bench_free(b);
}

static void a_demand_promotes_the_rest_of_a_guess_and_drops_the_other_guesses(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(10));

    guess(b, c, 0, 0, 3);
    assert_int_equal(start(b), 4);
    decide(b, c, 0, 0, 1);
    assert_int_equal(start(b), 6);
    assert_int_equal(b->reads[3].class, READ_GUESS);
    assert_int_equal(b->reads[4].class, READ_DEMAND);
    assert_int_equal(b->reads[4].file_offset, 4 * PIECE);
    finish_all(b);
    assert_true(cache_request_is_ready(b->clients[c]));
    assert_int_equal(start(b), 0);
    bench_free(b);
}

static void a_guess_evicts_nothing_that_is_held(void **state) {
    Bench *b = bench_new(4 * block_size_of(BYTES_OF(1)));
    size_t c = add_client(b, &disk, 2, BYTES_OF(1));

    ask(b, c, 0, 0, 2);
    fixture_settle(b->cache);
    guess(b, c, 1, 0, 2);
    assert_int_equal(start(b), 0);
    assert_false(cache_needs(b->cache).room);
    assert_int_equal(cache_stats(b->cache).evictions, 0);
    bench_free(b);
}

static void guesses_are_counted_and_teach_the_policy_nothing(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 2, BYTES_OF(1));

    guess(b, c, 1, 0, 3);
    fixture_settle(b->cache);
    decide(b, c, 1, 1, 4);

    GuessCounts counts = cache_client_take_guesses(b->clients[c]);
    assert_int_equal(counts.used, 4);
    assert_int_equal(counts.wasted, 2);
    assert_int_equal(usage_of(b, c, 1, 0).n_resident, 2);
    assert_true(usage_of(b, c, 1, 0).chance == 0 && usage_of(b, c, 1, 1).chance > 0);
    bench_free(b);
}

static void a_guess_takes_only_the_place_of_a_slice_that_is_worth_less(void **state) {
    Bench *b = bench_new(8 * block_size_of(BYTES_OF(1)));
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    for (int token = 0; token < 4; token++) {
        decide(b, c, 0, 0, 8);
        fixture_settle(b->cache);
    }
    cache_request_end(b->clients[c]);
    prefetch(b, c, 1, 0, 1, 0.1F);
    assert_int_equal(start(b), 0);

    for (int token = 0; token < 100; token++)
        decide(b, c, 0, 0, 7);
    cache_request_end(b->clients[c]);
    prefetch(b, c, 1, 0, 1, 0.1F);
    assert_int_equal(start(b), 1);
    assert_int_equal(usage_of(b, c, 0, 7).n_resident, 0);
    bench_free(b);
}

static void a_guess_outlasts_other_reads_and_a_wrong_one_goes_first(void **state) {
    Bench *b = bench_new(8 * block_size_of(BYTES_OF(1)));
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    guess(b, c, 1, 0, 1);
    fixture_settle(b->cache);
    for (uint32_t expert = 0; expert < 16; expert++) {
        decide(b, c, 0, expert, 1);
        fixture_settle(b->cache);
    }
    assert_int_equal(usage_of(b, c, 1, 0).n_resident, 1);
    decide(b, c, 1, 1, 1);
    fixture_settle(b->cache);
    assert_int_equal(usage_of(b, c, 1, 0).n_resident, 0);
    bench_free(b);
}

static void a_streamed_layer_is_read_in_order_of_use_into_a_quarter_of_the_arena(void **state) {
    Bench *b = bench_new(4 * (EXPERTS + 6) * block_size_of(BYTES_OF(1)));
    size_t c = add_client(b, &disk, 3, BYTES_OF(1));

    prefetch(b, c, 1, 0, EXPERTS, 0);
    assert_int_equal(start(b), 4);
    assert_int_equal(b->reads[3].class, READ_AHEAD);
    finish_all(b);
    fixture_settle(b->cache);
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        assert_int_equal(usage_of(b, c, 1, expert).n_resident, expert < 6 ? 2 : 1);
    bench_free(b);
}

static void a_failed_prefetch_does_not_fail_the_request(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    ask(b, c, 0, 0, 1);
    prefetch(b, c, 1, 0, 1, 0);
    assert_int_equal(start(b), 2);
    cache_read_done(b->cache, &b->reads[--b->n_reads], EIO, b->now);
    assert_int_equal(cache_request_error(b->clients[c]), 0);
    assert_int_equal(start(b), 0);
    bench_free(b);
}

static void background_reads_give_way_to_demand_but_are_not_starved(void **state) {
    Bench *b = bench_new(GIB);
    size_t loader = add_client(b, &disk, 1, BYTES_OF(8)), c = add_client(b, &disk, 1, BYTES_OF(400));
    size_t n_background = 0;

    load(b, loader, EXPERTS, true);
    assert_int_equal(start(b), 16);
    finish_all(b);
    ask(b, c, 0, 0, 2);
    for (size_t i = 0; i < 500; i++, b->now += MILLISECOND) {
        start(b);
        n_background += finish(b, 0).class == READ_BACKGROUND;
    }
    assert_in_range(n_background, 4, 5);
    bench_free(b);
}

static void warming_waits_until_the_device_is_quiet(void **state) {
    Bench *b = bench_new(GIB);
    size_t c = add_client(b, &disk, 1, BYTES_OF(1));

    load(b, c, EXPERTS, false);
    ask(b, c, 1, 0, 1);
    assert_int_equal(start(b), 1);
    finish_all(b);
    assert_int_equal(start(b), 0);
    b->now = cache_needs(b->cache).again_at;
    assert_int_equal(start(b), 16);
    bench_free(b);
}

/* The decoder asks for one small slice at a time, and only when it has the last. */
static void clients_take_turns_by_bytes(void **state) {
    Bench *b = bench_new(GIB);
    size_t prompt = add_client(b, &disk, 1, BYTES_OF(500)), decoder = add_client(b, &disk, 1, BYTES_OF(4));
    uint64_t bytes[2] = {0};

    ask(b, prompt, 0, 0, EXPERTS);
    start(b);
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        for (ask(b, decoder, 0, expert, 1); !cache_request_is_ready(b->clients[decoder]);
             b->now += MILLISECOND) {
            start(b);

            CacheRead read = finish(b, 0);
            bytes[read.client == b->models[decoder]] += read.length;
        }
    assert_in_range(100 * bytes[decoder] / (bytes[prompt] + bytes[decoder]), 45, 55);
    bench_free(b);
}

/* Serves a request from `disk`, and leaves other devices' reads hanging. Returns whether that was possible.
 */
static bool is_served(Bench *b, size_t c, uint32_t expert) {
    ask(b, c, 0, expert, 1);
    while (start(b))
        for (size_t i = b->n_reads; i-- > 0;)
            if (b->reads[i].client == b->models[c])
                finish(b, i);
    return cache_request_is_ready(b->clients[c]);
}

static void a_hung_device_gets_half_the_arena_at_most(void **state) {
    Bench *b = bench_new(8 * block_size_of(BYTES_OF(1)));
    size_t hung = add_client(b, &other_disk, 1, BYTES_OF(1)), healthy = add_client(b, &disk, 1, BYTES_OF(1));

    ask(b, hung, 0, 0, EXPERTS);
    assert_int_equal(start(b), 4);
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        assert_true(is_served(b, healthy, expert));
    bench_free(b);
}

static void small_slices_wait_behind_a_large_one_but_not_for_ever(void **state) {
    Bench *b = bench_new(8 * block_size_of(BYTES_OF(1)));
    size_t hung = add_client(b, &other_disk, 1, BYTES_OF(1)), large = add_client(b, &disk, 1, BYTES_OF(8));
    size_t small = add_client(b, &disk, 1, BYTES_OF(1));

    ask(b, hung, 0, 0, 1);
    start(b);
    assert_false(is_served(b, large, 0));
    assert_true(cache_needs(b->cache).room && cache_request_status(b->clients[large]).starved);
    assert_false(is_served(b, small, 0));
    b->now += SECOND;
    assert_true(is_served(b, small, 0));

    finish_all(b);
    cache_request_end(b->clients[hung]);
    cache_request_end(b->clients[small]);
    assert_true(is_served(b, large, 0));
    bench_free(b);
}

/* Keeps the window of a simulated device full, and returns the share of its bandwidth that was reached in the
 * end. Reads wait for `latency` side by side, and then take turns at `bandwidth`. */
static double drive(Meter *meter, uint64_t *now, double bandwidth, uint64_t latency) {
    struct {
        MeterMark mark;
        uint64_t bytes, ends_at;
    } reads[MOST_IN_FLIGHT] = {0};
    uint64_t n_started = 0, free_at = 0, start_at = *now, bytes = 0;

    for (uint64_t n_ended = 0; n_ended < 4000 || n_ended < n_started; n_ended++) {
        for (; n_ended < 4000 && meter->in_flight < meter->limits.window; n_started++) {
            uint64_t piece = meter->limits.piece;

            free_at = MAX(free_at, *now + latency) + (uint64_t)((double)piece / bandwidth * SECOND);
            reads[n_started % MOST_IN_FLIGHT].mark = meter_start(meter, piece, *now);
            reads[n_started % MOST_IN_FLIGHT].bytes = piece;
            reads[n_started % MOST_IN_FLIGHT].ends_at = free_at;
        }
        *now = reads[n_ended % MOST_IN_FLIGHT].ends_at;
        meter_finish(meter, &reads[n_ended % MOST_IN_FLIGHT].mark, reads[n_ended % MOST_IN_FLIGHT].bytes,
                     true, *now);
        start_at = n_ended == 3000 ? *now : start_at;
        bytes += n_ended > 3000 ? reads[n_ended % MOST_IN_FLIGHT].bytes : 0;
    }
    return (double)bytes / (double)(*now - start_at) * SECOND / bandwidth;
}

static void the_window_follows_the_device(void **state) {
    uint64_t now = SECOND;
    Meter meter;

    meter_init(&meter);
    assert_true(drive(&meter, &now, 7e9, 100 * MICROSECOND) > 0.98);
    assert_in_range(meter.limits.window, 24 * MIB, 32 * MIB);
    assert_true(drive(&meter, &now, 1e8, 100 * MICROSECOND) > 0.98);
    assert_in_range(meter.limits.window, 256 * KIB, 512 * KIB);
    assert_in_range(meter_bandwidth(&meter), 95000000, 105000000);

    /* A network file system is fast, but far away. */
    meter_init(&meter);
    assert_true(drive(&meter, &now, 5e8, 30 * MILLISECOND) > 0.95);
}

RUN_TESTS(TEST(a_large_slice_fills_the_window_in_pieces_and_is_published_whole),
          TEST(the_classes_go_in_order), TEST(reads_that_can_wait_leave_most_of_the_window_for_demand),
          TEST(a_whole_request_is_read_a_stage_at_a_time_with_no_word_from_its_client),
          TEST(a_whole_request_is_broken_up_when_anyone_lacks_room),
          TEST(a_demand_promotes_the_rest_of_a_guess_and_drops_the_other_guesses),
          TEST(guesses_wait_until_the_certain_reads_have_ended), TEST(a_guess_evicts_nothing_that_is_held),
          TEST(guesses_are_counted_and_teach_the_policy_nothing),
          TEST(a_guess_takes_only_the_place_of_a_slice_that_is_worth_less),
          TEST(a_guess_outlasts_other_reads_and_a_wrong_one_goes_first),
          TEST(a_streamed_layer_is_read_in_order_of_use_into_a_quarter_of_the_arena),
          TEST(a_failed_prefetch_does_not_fail_the_request),
          TEST(background_reads_give_way_to_demand_but_are_not_starved),
          TEST(warming_waits_until_the_device_is_quiet), TEST(clients_take_turns_by_bytes),
          TEST(a_hung_device_gets_half_the_arena_at_most),
          TEST(small_slices_wait_behind_a_large_one_but_not_for_ever), TEST(the_window_follows_the_device))
