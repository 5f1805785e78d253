/* The real cache, allocator and policy under random operations. The arena is real memory: a read stamps each
 * unit of its block when it starts and when it ends, and clients check the stamps through the directory. */
#include <errno.h>
#include <sys/mman.h>

#include "cache/background.h"
#include "cache/compaction.h"
#include "tests/unit/fixture.h"
#include "tests/unit/unit.h"

#define OPERATIONS 1000000
#define CEILING (128 * READ_UNIT)
#define N_MODELS 4
#define N_CLIENTS 6
#define N_READS 5
#define EXPERTS 8
#define GARBAGE UINT64_MAX

typedef struct {
    Cache cache;
    uint64_t seed;
    Model *models[N_MODELS];
    CacheClient *clients[N_CLIENTS];
    CacheRead reads[N_READS];
    size_t n_reads;
    uint64_t n_finished, n_checked, n_moves, n_shrinks;
    uint64_t arena[CEILING / sizeof(uint64_t)];
} World;

static uint32_t pick(World *w, uint64_t limit) {
    return random_below(&w->seed, limit);
}

static uint64_t stamp_of(const Slice *slice) {
    return slice->file->identity.id << 48 | slice->offset;
}

static void stamp(World *w, const Slice *slice, uint64_t value) {
    assert_true(slice->block->offset + slice->block->size <= w->cache.store.allocator.capacity);
    for (uint64_t at = 0; at < slice_block_size(slice); at += READ_UNIT)
        w->arena[(slice->block->offset + at) / sizeof(uint64_t)] = value;
}

static void check_ref(World *w, const SliceRef *ref) {
    const Slice *slice = ref->slice;
    uint64_t generation, offset;
    bool published = directory_look_up(&ref->model->directory[ref - ref->model->refs], &generation, &offset);

    assert_int_equal(published, slice->state == SLICE_RESIDENT);
    for (uint64_t at = align_down(offset, READ_UNIT); published && at < offset + slice->length;
         at += READ_UNIT)
        assert_int_equal(w->arena[at / sizeof(uint64_t)], stamp_of(slice));
    w->n_checked += published;
}

static void check_everything(World *w) {
    const Store *store = &w->cache.store;
    uint64_t resident = 0;
    const Block *block;

    assert_true(allocator_is_sane(&store->allocator));
    TAILQ_FOREACH (block, &store->allocator.blocks, by_address) {
        const Slice *slice = block->owner;

        assert_true(!slice || (slice->block == block && slice->state != SLICE_ABSENT));
        resident += slice && slice->state == SLICE_RESIDENT ? slice->length : 0;
    }
    assert_int_equal(resident, store->resident_bytes);
    assert_true(store->pinned_blocks < w->cache.budget);
    for (size_t m = 0; m < N_MODELS; m++)
        for (size_t i = 0; w->models[m] && i < w->models[m]->n_slices; i++)
            check_ref(w, &w->models[m]->refs[i]);
}

static void start_read(World *w) {
    CacheRead *read = &w->reads[w->n_reads];
    Hold least = pick(w, 2) ? HOLD_LEASE : HOLD_RESERVATION;

    if (w->n_reads < N_READS && (cache_next_read(&w->cache, least, read) ||
                                 background_next_read(&w->cache, BACKGROUND_PRELOAD, read)))
        stamp(w, w->reads[w->n_reads++].slice, GARBAGE);
}

static void finish_read(World *w, bool may_fail) {
    if (!w->n_reads)
        return;

    CacheRead *chosen = &w->reads[pick(w, w->n_reads)], read = *chosen;
    bool fails = may_fail && pick(w, 50) == 0;
    *chosen = w->reads[--w->n_reads];
    stamp(w, read.slice, fails ? GARBAGE : stamp_of(read.slice));
    cache_read_done(&w->cache, &read, fails ? EIO : 0);
}

/* Uses one slice, if one is there. */
static void advance(World *w, CacheClient *client) {
    CacheRequest *request = &client->request;
    bool stage_done = true;

    if (!request->id)
        return;
    request_advance(request, request->stage, NULL, 0);
    for (uint32_t i = 0; !request->error && i < request->stage_size; i++) {
        const RequestItem *item = &request->items[request->stage * request->stage_size + i];

        stage_done &= item->released;
        if (!item->released && item->ref->slice->state == SLICE_RESIDENT) {
            assert_true(request_is_ready(request));
            check_ref(w, item->ref);
            request_advance(request, request->stage, &i, 1);
            return;
        }
    }
    if (!stage_done) {
        assert_false(request_is_ready(request));
    } else if (!request->error && (request->stage + 1) * request->stage_size < request->n_items) {
        request_advance(request, request->stage + 1, NULL, 0);
    } else {
        w->n_finished += !request->error;
        request_end(&w->cache, client);
    }
}

static void begin(World *w, CacheClient *client) {
    uint32_t experts[EXPERTS];
    Step step = fixture_random_step(client->model, pick(w, client->model->n_groups), 1 + pick(w, EXPERTS),
                                    experts, &w->seed);

    step.n_tokens = pick(w, 4) ? 1 : 100;
    cache_client_observe(&w->cache, client, &step);
    assert_true(request_begin(&w->cache, client, &step));
}

static void compaction(World *w) {
    Allocator *allocator = &w->cache.store.allocator;
    bool too_large = allocator->capacity > w->cache.budget, scattered = w->cache.store.pins_scattered;
    uint64_t more = allocator->capacity + 16 * READ_UNIT;

    if (allocator->capacity < w->cache.budget)
        assert_true(allocator_grow(allocator, MIN(more, w->cache.budget)));
    if (compaction_step(&w->cache, (char *)w->arena) != COMPACTION_DONE)
        return;
    assert_true(allocator->capacity <= w->cache.budget);
    w->n_moves += scattered;
    w->n_shrinks += too_large;
}

static void toggle_pin(World *w, Model *model) {
    SliceRef *ref = &model->refs[pick(w, model->n_slices)];
    uint64_t wanted = w->cache.store.pinned_blocks + slice_block_size(ref->slice);

    store_pin(&w->cache.store, ref,
              !ref->pinned && wanted <= compaction_pin_limit(&w->cache, w->cache.budget));
    background_fetch_pins(model);
}

static void resize(World *w) {
    uint64_t budget = (4 + pick(w, CEILING / READ_UNIT - 3)) * READ_UNIT;

    if (w->cache.store.pinned_blocks <= compaction_pin_limit(&w->cache, budget))
        w->cache.budget = budget;
    cache_settle(&w->cache);
}

static void toggle_model(World *w, size_t m) {
    Model *model = w->models[m];

    if (model && !LIST_EMPTY(&model->clients))
        return;
    if (model)
        fixture_remove_model(&w->cache, model);
    /* The last two are one file, and share their first groups. */
    w->models[m] = model ? NULL
                         : fixture_add_model(&w->cache, 1 + MIN(m, 2), 1 + (uint32_t)m, EXPERTS, m ? 3 : 1,
                                             1000, 8000 * MIN(m, 2));
}

static void toggle_client(World *w, CacheClient **client, Model *model) {
    if (*client)
        cache_client_free(&w->cache, *client);
    *client = !*client && model ? cache_client_new(model) : NULL;
}

static void operate(World *w) {
    CacheClient **client = &w->clients[pick(w, N_CLIENTS)];
    uint32_t m = pick(w, N_MODELS), dice = pick(w, 1000), expert = pick(w, EXPERTS);

    if (dice < 250)
        start_read(w);
    else if (dice < 480)
        finish_read(w, true);
    else if (dice < 930 && *client)
        ((*client)->request.id && dice > 481 ? advance : begin)(w, *client);
    else if (dice < 980)
        compaction(w);
    else if (dice < 984 && *client && (*client)->request.id)
        request_revoke(&(*client)->request);
    else if (dice < 990 && w->models[m])
        toggle_pin(w, w->models[m]);
    else if (dice < 992 && w->models[m])
        assert_true(background_begin(&w->cache, w->models[m], BACKGROUND_LOAD + dice % 2, &expert, 1) <= 1);
    else if (dice < 994)
        resize(w);
    else if (dice < 996)
        toggle_model(w, m);
    else
        toggle_client(w, client, w->models[m]);
}

/* With no new work, every request and background must come to an end. */
static void drain(World *w) {
    for (unsigned round = 0;
         !TAILQ_EMPTY(&w->cache.turns) || w->n_reads || background_wait(&w->cache, BACKGROUND_PRELOAD);
         round++) {
        assert_true(round < 5000);
        compaction(w);
        start_read(w);
        finish_read(w, false);
        for (size_t c = 0; c < N_CLIENTS; c++)
            if (w->clients[c])
                advance(w, w->clients[c]);
    }
    for (size_t m = 0; m < N_MODELS; m++)
        for (size_t i = 0; w->models[m] && i < w->models[m]->n_slices; i++)
            assert_int_equal(
                w->models[m]->refs[i].slice->n_leases + w->models[m]->refs[i].slice->n_reservations, 0);
}

static void invariants_hold_through_a_million_operations(void **state) {
    static World world = {.seed = 1};
    World *w = &world;

    cache_init(&w->cache, CEILING);
    for (unsigned i = 1; i <= OPERATIONS; i++) {
        operate(w);
        if (i % 50 == 0)
            check_everything(w);
        if (i % 5000 == 0)
            drain(w);
    }
    for (size_t c = 0; c < N_CLIENTS; c++)
        toggle_client(w, &w->clients[c], NULL);
    for (size_t m = 0; m < N_MODELS; m++)
        if (w->models[m])
            toggle_model(w, m);

    assert_int_equal(w->cache.store.allocator.free_bytes, w->cache.store.allocator.capacity);
    assert_int_equal(w->cache.store.resident_bytes + w->cache.store.pinned_blocks, 0);
    assert_true(w->n_finished > 3000 && w->n_checked > 100000 && w->cache.store.evictions > 10000);
    assert_true(w->n_moves > 1000 && w->n_shrinks > 100);
    cache_deinit(&w->cache);
}

static double fill_after_use(Cache *cache, Model *model, uint64_t *seed) {
    CacheClient *client = cache_client_new(model);
    uint32_t experts[6];

    for (uint32_t visit = 0; visit < 12 * model->n_groups; visit++) {
        Step step =
            fixture_random_step(model, visit % (uint32_t)model->n_groups, N_ELEMENTS(experts), experts, seed);

        fixture_serve(cache, client, &step);
    }
    cache_client_free(cache, client);
    return (double)cache->store.resident_bytes / (double)cache->budget;
}

static void a_full_arena_is_nearly_all_experts(void **state) {
    char *arena = mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uint64_t seed = 1;
    Cache cache;

    cache_init(&cache, GIB);
    assert_true(arena != MAP_FAILED && allocator_grow(&cache.store.allocator, GIB));

    /* Slices like IQ4_XS to Q6_K of 2048 x 512, and larger and smaller ones. */
    Model *models[] = {fixture_add_model(&cache, 1, 48, 128, 3, 557056, 303104),
                       fixture_add_model(&cache, 2, 24, 64, 3, 1622016, 1400000),
                       fixture_add_model(&cache, 3, 96, 128, 3, 221184, 120000)};
    double fill = fill_after_use(&cache, models[0], &seed);
    print_message("fill: %.3f\n", fill);
    assert_true(fill >= 0.94);

    for (size_t i = 0; cache.store.pinned_blocks < GIB / 8; i += 7)
        if (models[0]->refs[i].slice->state == SLICE_RESIDENT)
            store_pin(&cache.store, &models[0]->refs[i], true);
    while (compaction_step(&cache, arena) != COMPACTION_DONE)
        continue;
    for (size_t turn = 1; turn <= 12; turn++) {
        fill = fill_after_use(&cache, models[turn % 3], &seed);
        print_message("fill with pins, after %zu switches: %.3f\n", turn, fill);
        assert_true(fill >= 0.90);
    }
    for (size_t m = 0; m < N_ELEMENTS(models); m++)
        fixture_remove_model(&cache, models[m]);
    cache_deinit(&cache);
    munmap(arena, GIB);
}

static size_t count_reads(Cache *cache, Hold least) {
    size_t n = 0;

    for (CacheRead read; cache_next_read(cache, least, &read); n++)
        cache_read_done(cache, &read, 0);
    return n;
}

static void later_stages_can_be_held_back(void **state) {
    uint32_t experts[4];
    uint64_t seed = 1;
    Cache cache;

    cache_init(&cache, MIB);
    assert_true(allocator_grow(&cache.store.allocator, MIB));

    Model *model = fixture_add_model(&cache, 1, 1, EXPERTS, 3, 1000, 0);
    CacheClient *client = cache_client_new(model);
    Step step = fixture_random_step(model, 0, N_ELEMENTS(experts), experts, &seed);
    assert_true(request_begin(&cache, client, &step));
    assert_int_equal(count_reads(&cache, HOLD_LEASE), 4);
    request_advance(&client->request, 1, NULL, 0);
    assert_int_equal(count_reads(&cache, HOLD_LEASE), 4);
    assert_int_equal(count_reads(&cache, HOLD_RESERVATION), 4);
    cache_client_free(&cache, client);
    fixture_remove_model(&cache, model);
    cache_deinit(&cache);
}

static float counted_price(const void *owner, void *n_calls) {
    ++*(size_t *)n_calls;
    return *(const float *)owner;
}

static void short_searches_add_up_to_a_whole_one(void **state) {
    static float prices[4096];
    const size_t cheapest = 100, next_cheapest = 3000;
    Allocator allocator;
    Block *found = NULL;

    allocator_init(&allocator);
    assert_true(allocator_grow(&allocator, N_ELEMENTS(prices) * READ_UNIT));
    for (size_t i = 0; i < N_ELEMENTS(prices); i++) {
        prices[i] = i == cheapest ? 1 : i == next_cheapest ? 2 : 3;
        assert_non_null(allocator_take(&allocator, READ_UNIT, &prices[i]));
    }
    for (size_t i = 0; i < N_ELEMENTS(prices) / 16; i++) {
        size_t n_calls = 0;

        found = allocator_find_run(&allocator, READ_UNIT, counted_price, &n_calls);
        assert_in_range(n_calls, 16, 64);
    }
    assert_int_equal(found->offset, cheapest * READ_UNIT);
    prices[cheapest] = -1;
    assert_int_equal(allocator_find_run(&allocator, READ_UNIT, counted_price, &(size_t){0})->offset,
                     next_cheapest * READ_UNIT);
    allocator_deinit(&allocator);
}

RUN_TESTS(TEST(invariants_hold_through_a_million_operations), TEST(a_full_arena_is_nearly_all_experts),
          TEST(later_stages_can_be_held_back), TEST(short_searches_add_up_to_a_whole_one))
