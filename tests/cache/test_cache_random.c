/* The real cache, allocator and policy under random operations. The arena is real memory: a piece stamps each
 * of its units when it starts and when it ends, and clients check the stamps through the directory. A release
 * or a commit spoils its range at any later time, as a late punch would. */
#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "cache/objects.h"
#include "tests/cache/fixture.h"
#include "tests/support/unit.h"

#define OPERATIONS 1000000
#define SPAN (128 * READ_UNIT)
#define N_MODELS 4
#define N_FILES 3
#define N_CLIENTS 6
#define N_READS 5
#define N_CHANGES 8
#define EXPERTS 8
#define GARBAGE UINT64_MAX

typedef struct {
    CacheClient *cached;
    FakeModel *model;
    bool has_request, released[EXPERTS];
    uint32_t experts[EXPERTS], stage;
    int awaited; /* by the cache's last count; negative unless it watches the directory, and says nothing */
    Step step;
} Client;

typedef struct {
    CacheRead order;
    uint64_t file, version; /* as of the read's start */
} Read;

typedef struct {
    PageRange range;
    bool commits;
} Change;

typedef struct {
    Cache *cache;
    uint64_t seed, now;
    FakeModel *models[N_MODELS];
    uint64_t pins[N_MODELS];
    uint64_t versions[N_FILES];
    Client clients[N_CLIENTS];
    Read reads[N_READS];
    size_t n_reads;
    Change changes[N_CHANGES];
    size_t n_changes;
    bool has_memory[SPAN / READ_UNIT];
    bool bars_first_model;
    uint64_t n_squeezes, n_finished, n_checked, n_shrinks, n_pieces[READ_BACKGROUND + 1], n_later_pieces;
    uint64_t n_watched, n_broken_up;
    uint64_t arena[SPAN / sizeof(uint64_t)];
} World;

static const ReadLimits devices[] = {{8 * READ_UNIT, READ_UNIT}, {16 * READ_UNIT, 2 * READ_UNIT}};

static uint32_t pick(World *w, uint64_t limit) {
    return random_below(&w->seed, limit);
}

static uint64_t stamp_of(uint64_t file, uint64_t version, uint64_t offset) {
    return file << 60 | version << 32 | offset;
}

/* The last word of a unit tells which file it was read from, even past the end of a slice. */
static uint64_t *origin_of(World *w, uint64_t unit_offset) {
    return &w->arena[(unit_offset + READ_UNIT) / sizeof(uint64_t) - 1];
}

static void stamp(World *w, const Read *read, bool right) {
    const CacheRead *order = &read->order;

    for (uint64_t at = 0; at < order->length; at += READ_UNIT) {
        assert_true(w->has_memory[(order->arena_offset + at) / READ_UNIT]);
        w->arena[(order->arena_offset + at) / sizeof(uint64_t)] =
            right ? stamp_of(read->file, read->version, order->file_offset + at) : GARBAGE;
        *origin_of(w, order->arena_offset + at) = read->file + 1;
    }
}

/* Returns whether the slice is in the directory. Unless old bytes are still being dropped, it must be right.
 */
static bool check_slice(World *w, const FakeModel *model, size_t number) {
    const Extent *extent = &model->layout.extents[number];
    uint64_t generation, offset;
    bool published = directory_look_up(&model->directory[number], &generation, &offset);

    if (!published || cache_model_is_stale(model->cached))
        return published;
    for (uint64_t at = align_down(offset, READ_UNIT); at < offset + extent->length; at += READ_UNIT)
        assert_int_equal(w->arena[at / sizeof(uint64_t)],
                         stamp_of(model->file, w->versions[model->file], extent->offset + at - offset));
    w->n_checked++;
    return true;
}

static void check_everything(World *w) {
    assert_true(cache_is_sane(w->cache));
    assert_true(cache_stats(w->cache).pinned_blocks < cache_stats(w->cache).limit);
    for (size_t m = 0; m < N_MODELS; m++)
        for (size_t i = 0; w->models[m] && i < w->models[m]->layout.n_slices; i++)
            check_slice(w, w->models[m], i);
}

static bool start_read(World *w) {
    Read *read = &w->reads[w->n_reads];

    if (w->n_reads == N_READS || !cache_next_read(w->cache, w->now, &read->order))
        return false;
    read->file = ((FakeModel *)read->order.client)->file;
    read->version = w->versions[read->file];
    stamp(w, read, false);
    w->n_pieces[read->order.class]++;
    w->n_later_pieces += !read->order.starts_slice;
    w->n_reads++;
    return true;
}

static void finish_read(World *w, bool may_fail) {
    if (!w->n_reads)
        return;

    Read *chosen = &w->reads[pick(w, w->n_reads)], read = *chosen;
    bool fails = may_fail && pick(w, 100) == 0;
    /* An abandoned read may fill its block with anything, at any later time. */
    if (may_fail && read.order.queue && pick(w, 50) == 0) {
        assert_true(cache_read_abandon(w->cache, &chosen->order));
        return;
    }
    fails |= !read.order.queue;
    *chosen = w->reads[--w->n_reads];
    stamp(w, &read, !fails);
    cache_read_done(w->cache, &read.order, fails && read.order.queue ? EIO : 0, w->now);
}

/* A client that watches is woken only when the count changes. So the count must be the directory's, and must
 * never rise. It returns whether the client did anything. */
static bool watch(World *w, Client *client) {
    const Group *group = &client->model->layout.groups[client->step.group];
    int awaited = cache_request_awaited(client->cached), absent = 0;

    assert_true(awaited <= client->awaited);
    client->awaited = awaited;
    w->n_broken_up += awaited < 0;
    if (awaited < 0)
        return true;
    assert_int_equal(cache_request_error(client->cached), 0);
    for (uint32_t part = 0; part < client->step.n_parts; part++)
        for (uint32_t i = 0; i < client->step.n_experts; i++)
            absent +=
                !check_slice(w, client->model, group->first_slice + part * EXPERTS + client->experts[i]);
    assert_int_equal(absent, awaited);
    if (absent)
        return false;
    w->n_watched++;
    client->has_request = false;
    cache_request_end(client->cached);
    return true;
}

/* Uses one slice, if one is there. Returns whether the client did anything. */
static bool advance(World *w, Client *client) {
    bool stage_done = true;

    if (!client->has_request)
        return false;
    if (client->awaited >= 0)
        return watch(w, client);

    const Group *group = &client->model->layout.groups[client->step.group];
    assert_int_equal(cache_request_advance(client->cached, client->stage, NULL, 0), 0);
    for (uint32_t i = 0; !cache_request_error(client->cached) && i < client->step.n_experts; i++) {
        stage_done &= client->released[i];
        if (!client->released[i] &&
            check_slice(w, client->model,
                        group->first_slice + client->stage * EXPERTS + client->experts[i])) {
            assert_true(cache_request_is_ready(client->cached));
            client->released[i] = true;
            assert_int_equal(cache_request_advance(client->cached, client->stage, &i, 1), 0);
            return true;
        }
    }
    assert_int_equal(cache_request_is_ready(client->cached), stage_done);
    if (!stage_done)
        return false;
    memset(client->released, 0, sizeof(client->released));
    if (!cache_request_error(client->cached) && ++client->stage < client->step.n_parts) {
        assert_int_equal(cache_request_advance(client->cached, client->stage, NULL, 0), 0);
        return true;
    }
    w->n_finished += !cache_request_error(client->cached);
    client->has_request = false;
    cache_request_end(client->cached);
    return true;
}

static Step random_step(World *w, const FakeModel *model, uint32_t *experts) {
    uint32_t group = pick(w, model->layout.n_groups);

    return fixture_random_step(model, group, 1 + pick(w, EXPERTS), experts, &w->seed);
}

static void begin(World *w, Client *client) {
    uint32_t guessed[EXPERTS];
    float chances[EXPERTS];
    Step guess = random_step(w, client->model, guessed);

    *client = (Client){client->cached, client->model, .has_request = true};
    client->step = random_step(w, client->model, client->experts);
    client->step.n_tokens = pick(w, 4) ? 1 : 100;
    cache_client_observe(client->cached, &client->step);
    cache_client_set_yielding(client->cached, pick(w, 20) == 0);
    assert_true(cache_request_begin(client->cached, &client->step));
    if (pick(w, 2))
        cache_request_lease_whole(client->cached);
    client->awaited = cache_request_awaited(client->cached);
    for (size_t i = 0; i < guess.n_experts; i++)
        chances[i] = (float)(1 + pick(w, 10)) / 10;
    if (pick(w, 4) == 0)
        cache_client_prefetch(client->cached, &guess, pick(w, 2) ? chances : NULL);
}

static void finish_change(World *w) {
    if (!w->n_changes)
        return;

    Change *chosen = &w->changes[pick(w, w->n_changes)], change = *chosen;
    bool has_memory = change.commits;
    *chosen = w->changes[--w->n_changes];
    for (uint64_t at = change.range.offset; at < change.range.offset + change.range.size; at += READ_UNIT) {
        assert_int_equal(w->has_memory[at / READ_UNIT], !change.commits && !change.range.is_sweep);
        w->has_memory[at / READ_UNIT] = has_memory;
        w->arena[at / sizeof(uint64_t)] = GARBAGE;
        *origin_of(w, at) = 0;
    }
    cache_pages_done(w->cache, &change.range, has_memory);
}

static void take_turn(World *w) {
    CacheStats before = cache_stats(w->cache);
    PageRange range;

    if (cache_needs(w->cache).memory && w->n_changes < N_CHANGES &&
        cache_next_commit(w->cache, 16 * READ_UNIT, &range)) {
        uint64_t held = range.size;

        for (size_t i = 0; i < N_ELEMENTS(w->has_memory); i++)
            held += w->has_memory[i] * READ_UNIT;
        assert_true(held <= before.size);
        w->changes[w->n_changes++] = (Change){range, true};
    }
    cache_work(w->cache);
    while (w->n_changes < N_CHANGES && cache_next_release(w->cache, &range))
        w->changes[w->n_changes++] = (Change){range, false};
    w->n_shrinks += before.committed > before.size && cache_stats(w->cache).committed <= before.size;
}

static void toggle_pin(World *w, size_t m) {
    w->pins[m] ^= (uint64_t)1 << pick(w, w->models[m]->layout.n_experts);
    if (pick(w, 4) == 0)
        w->pins[m] &= w->seed;
    cache_model_pin(w->models[m]->cached, &w->pins[m]);
    w->pins[m] = *cache_model_pins(w->models[m]->cached);
}

static void load(World *w, FakeModel *model) {
    LoadPlan plan = {malloc(sizeof(uint32_t)), 1, 0, calloc(model->layout.n_experts, sizeof(float))};

    assert_true(plan.experts && plan.shares);
    plan.experts[0] = pick(w, model->layout.n_experts);
    plan.bytes = model->layout.experts[plan.experts[0]].bytes;
    cache_model_load(model->cached, plan, pick(w, 2));
}

static void resize(World *w) {
    uint64_t limit = (4 + pick(w, SPAN / READ_UNIT - 3)) * READ_UNIT;
    uint64_t size = pick(w, 2) ? limit : (1 + pick(w, limit / READ_UNIT)) * READ_UNIT;

    if (cache_stats(w->cache).pinned_blocks <= cache_pin_limit(w->cache, limit))
        cache_set_sizes(w->cache, (ArenaSizes){limit, size, pick(w, 2) * size});
    w->n_squeezes += cache_stats(w->cache).pins_give_way;
    if (pick(w, 4) == 0)
        (pick(w, 2) ? cache_trim : cache_sweep)(w->cache);
}

static void toggle_model(World *w, size_t m) {
    FakeModel *model = w->models[m];
    /* The last two are one file, and share their first groups. */
    size_t file = MIN(m, N_FILES - 1);

    if (!m && w->bars_first_model)
        return;
    for (size_t c = 0; model && c < N_CLIENTS; c++)
        if (w->clients[c].model == model)
            return;
    w->pins[m] = 0;
    w->models[m] =
        model ? NULL
              : fixture_model(w->cache, file,
                              (FakeShape){1 + (uint32_t)m, EXPERTS, m ? 3 : 1, 1000, 8000 * (uint32_t)file});
    if (model)
        cache_model_remove(model->cached);
    else
        cache_model_note_version(w->models[m]->cached, 0, w->versions[file]);
}

static void toggle_client(Client *client, FakeModel *model) {
    if (client->cached)
        cache_client_free(client->cached);
    *client = !client->cached && model ? (Client){fixture_client(model, &devices[model->file % 2]), model}
                                       : (Client){0};
}

static void change_a_model(World *w, Client *client, uint32_t dice) {
    uint32_t m = pick(w, N_MODELS);
    FakeModel *model = w->models[m];

    if (dice < 6 && model)
        toggle_pin(w, m);
    else if (dice < 8 && model)
        load(w, model);
    else if (dice < 9 && model)
        cache_model_evict(model->cached, pick(w, model->layout.n_experts));
    else if (dice < 10 && model)
        cache_model_note_version(model->cached, 0, ++w->versions[model->file]);
    else if (dice < 12)
        resize(w);
    else if (dice < 14)
        toggle_model(w, m);
    else
        toggle_client(client, model);
}

static void operate(World *w) {
    Client *client = &w->clients[pick(w, N_CLIENTS)];
    uint32_t dice = pick(w, 1000);

    w->now += MILLISECOND;
    if (dice < 270)
        start_read(w);
    else if (dice < 310)
        finish_change(w);
    else if (dice < 520)
        finish_read(w, true);
    else if (dice < 930 && client->has_request && dice > 520)
        advance(w, client);
    else if (dice < 930 && client->cached && dice % 4 == 0)
        begin(w, client);
    else if (dice < 978)
        take_turn(w);
    else if (dice < 982 && client->has_request)
        cache_request_revoke(client->cached);
    else if (dice >= 982)
        change_a_model(w, client, dice - 982);
}

/* With no new work, every request must end, and every pin of a model with a client must be read. Clients move
 * only when the cache has stopped, and the cache may not stop while it claims to wait for nothing. */
static void drain(World *w) {
    for (unsigned round = 0, n_idle = 0; n_idle < 3; round++) {
        bool busy = w->n_reads || w->n_changes;

        assert_true(round < 5000);
        finish_read(w, false);
        finish_change(w);
        take_turn(w);
        while (start_read(w))
            busy = true;

        CacheNeeds needs = cache_needs(w->cache);
        w->now = needs.again_at == UINT64_MAX ? w->now + MILLISECOND : MAX(w->now, needs.again_at);
        busy |= w->n_changes || needs.another_turn || needs.memory || needs.again_at != UINT64_MAX;
        for (size_t c = 0; !busy && c < N_CLIENTS; c++)
            n_idle = advance(w, &w->clients[c]) ? UINT32_MAX : n_idle;
        n_idle = busy ? 0 : n_idle + 1;
    }
    for (const Client *client = w->clients; client < w->clients + N_CLIENTS; client++) {
        assert_false(client->has_request);
        assert_true(!client->model || !cache_model_stats(client->model->cached).pending_bytes);
    }
    assert_true(cache_stats(w->cache).committed <= cache_stats(w->cache).size);
}

static void remove_everything(World *w) {
    for (size_t c = 0; c < N_CLIENTS; c++)
        toggle_client(&w->clients[c], NULL);
    for (size_t m = 0; m < N_MODELS; m++)
        if (w->models[m])
            toggle_model(w, m);
    fixture_settle(w->cache);
}

static void invariants_hold_through_a_million_operations(void **state) {
    static World world = {.seed = 1};
    World *w = &world;

    w->cache = fixture_cache(SPAN, (char *)w->arena);
    memset(w->has_memory, true, sizeof(w->has_memory));
    cache_set_preload(w->cache, true);
    for (unsigned i = 1; i <= OPERATIONS; i++) {
        operate(w);
        if (i % 50 == 0)
            check_everything(w);
        if (i % 1000 == 0)
            drain(w);
    }
    remove_everything(w);

    CacheStats end = cache_stats(w->cache);
    assert_int_equal(end.free_bytes, end.committed);
    assert_int_equal(end.resident_bytes + end.pinned_blocks, 0);
    assert_true(w->n_finished > 3000 && w->n_checked > 100000 && end.evictions > 10000);
    assert_true(end.compacted_bytes > 1000 * READ_UNIT && w->n_shrinks > 100 && w->n_later_pieces > 10000);
    assert_true(w->n_squeezes > 50 && w->n_watched > 500 && w->n_broken_up > 500);
    for (ReadClass class = 0; class <= READ_BACKGROUND; class ++)
        assert_true(w->n_pieces[class] > 1000);
    cache_free(w->cache);
}

static size_t units_of_first_model(World *w) {
    size_t n = 0;

    for (uint64_t at = 0; at < SPAN; at += READ_UNIT)
        n += *origin_of(w, at) == 1;
    return n;
}

static void a_scrub_leaves_nothing_of_a_removed_model_while_others_go_on(void **state) {
    static World world = {.seed = 2};
    World *w = &world;
    size_t n_scrubbed = 0;

    w->cache = fixture_cache(SPAN, (char *)w->arena);
    memset(w->has_memory, true, sizeof(w->has_memory));
    for (unsigned round = 0; round < 500; round++) {
        if (!w->models[0])
            toggle_model(w, 0);
        toggle_client(w->clients, NULL);
        toggle_client(w->clients, w->models[0]);
        for (unsigned i = 0; i < 1000; i++)
            operate(w);
        for (Client *client = w->clients; client < w->clients + N_CLIENTS; client++)
            if (client->model == w->models[0])
                toggle_client(client, NULL);
        if (w->models[0])
            toggle_model(w, 0);
        n_scrubbed += units_of_first_model(w);
        w->bars_first_model = true;
        cache_scrub(w->cache);
        for (unsigned i = 0; cache_is_scrubbing(w->cache); i++) {
            assert_true(i < OPERATIONS);
            operate(w);
        }
        assert_int_equal(units_of_first_model(w), 0);
        check_everything(w);
        drain(w);
        w->bars_first_model = false;
    }
    assert_true(n_scrubbed > 1000);
    remove_everything(w);
    cache_free(w->cache);
}

static void the_checker_notices_a_wrong_count(void **state) {
    Cache *cache = fixture_cache(MIB, NULL);
    FakeModel *model = fixture_model(cache, 1, (FakeShape){1, EXPERTS, 1, 1000});
    CacheClient *client = fixture_client(model, &fixture_device);
    Step step = fixture_step(model, 0, &(uint32_t){0}, 1);

    fixture_serve(cache, client, &step);
    Slice *slice = model->cached->refs[0].slice;
    uint32_t *counts[] = {&slice->n_leases, &slice->n_reservations, &slice->n_pins, &slice->n_in_flight};
    for (size_t i = 0; i < N_ELEMENTS(counts); i++) {
        ++*counts[i];
        assert_false(cache_is_sane(cache));
        --*counts[i];
        assert_true(cache_is_sane(cache));
    }
    cache_client_free(client);
    cache_model_remove(model->cached);
    cache_free(cache);
}

RUN_TESTS(TEST(invariants_hold_through_a_million_operations),
          TEST(a_scrub_leaves_nothing_of_a_removed_model_while_others_go_on),
          TEST(the_checker_notices_a_wrong_count))
