#include "cache/cache.h"

#include <errno.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/macros.h"

/* Reading further ahead of a client would gain no speed, and would push out slices that others need. */
#define READ_AHEAD_BYTES (32 * MIB)

void cache_init(Cache *cache, uint64_t budget) {
    *cache = (Cache){.budget = budget};
    store_init(&cache->store);
    TAILQ_INIT(&cache->turns);
}

void cache_deinit(Cache *cache) {
    store_deinit(&cache->store);
}

CacheClient *cache_client_new(Model *model) {
    CacheClient *client = calloc(1, sizeof(*client));
    Policy *policy = policy_new(model->groups, (uint32_t)model->n_groups);

    if (!client || !policy || !RESERVE(model->policies, model->policies_capacity, model->n_policies + 1)) {
        policy_free(policy);
        free(client);
        return NULL;
    }
    client->model = model;
    LIST_INSERT_HEAD(&model->clients, client, in_model);
    client->policy = model->policies[model->n_policies++] = policy;
    return client;
}

void cache_client_free(Cache *cache, CacheClient *client) {
    Model *model = client->model;
    size_t at = 1;

    request_end(cache, client);
    policy_absorb(model->policies[0], client->policy, cache->store.now);
    while (model->policies[at] != client->policy)
        at++;
    model->policies[at] = model->policies[--model->n_policies];
    model->aged_at = -1;
    LIST_REMOVE(client, in_model);
    policy_free(client->policy);
    free(client->request.items);
    free(client);
}

void cache_client_observe(Cache *cache, CacheClient *client, const Step *step) {
    Model *model = client->model;

    /* Only groups in use are preloaded: others may be on a GPU. */
    if (!model->visited[step->group])
        model->background[BACKGROUND_PRELOAD] = (Background){.n = model->n_slices};
    model->visited[step->group] = true;

    cache->store.now += 1.0 / (double)model->n_groups;
    policy_observe(client->policy, step, cache->store.now);
}

static const SliceRef *step_ref(const Model *model, const Step *step, size_t item) {
    uint32_t part = step->parts[item / step->n_experts], expert = step->experts[item % step->n_experts];

    return &model->refs[group_slice(&model->groups[step->group], part, expert)];
}

size_t cache_client_count_absent(const CacheClient *client, const Step *step) {
    size_t n_absent = 0;

    for (size_t i = 0; i < step->n_parts * step->n_experts; i++)
        n_absent += step_ref(client->model, step, i)->slice->state != SLICE_RESIDENT;
    return n_absent;
}

static void item_hold(RequestItem *item, Hold hold) {
    Slice *slice = item->ref->slice;

    slice->n_leases += (uint32_t)((hold == HOLD_LEASE) - (item->hold == HOLD_LEASE));
    slice->n_reservations += (uint32_t)((hold == HOLD_RESERVATION) - (item->hold == HOLD_RESERVATION));
    item->hold = (uint8_t)hold;
}

static size_t stage_end(const CacheRequest *request) {
    return (request->stage + 1) * request->stage_size;
}

/* Derives every hold and sum from the stage and the flags. */
static void request_settle(CacheRequest *request) {
    bool holds_nothing = !request->id || request->revoked || request->error;

    request->cursor = request->stage * request->stage_size;
    request->stage_bytes = request->later_bytes = 0;
    for (size_t i = 0; i < request->n_items; i++) {
        RequestItem *item = &request->items[i];
        bool later = i >= stage_end(request);

        if (holds_nothing || i < request->cursor || item->released) {
            item_hold(item, HOLD_NONE);
            continue;
        }
        item_hold(item, later ? HOLD_RESERVATION : HOLD_LEASE);
        item->charged &= item->ref->slice->state != SLICE_ABSENT;
        if (item->charged)
            *(later ? &request->later_bytes : &request->stage_bytes) += item->ref->slice->length;
    }
}

static void request_check(const Cache *cache, CacheRequest *request) {
    for (size_t i = 0; i < request->n_items; i++) {
        const Slice *slice = request->items[i].ref->slice;

        if (!slice->n_pins && slice_block_size(slice) + cache->store.pinned_blocks > cache->budget)
            request->error = EFBIG;
    }
    request_settle(request);
}

void cache_settle(Cache *cache) {
    CacheClient *client;

    TAILQ_FOREACH (client, &cache->turns, in_turn)
        request_check(cache, &client->request);
}

bool request_begin(Cache *cache, CacheClient *client, const Step *step) {
    CacheRequest *request = &client->request;
    size_t n_items = step->n_parts * step->n_experts;

    request_end(cache, client);
    if (!RESERVE(request->items, request->capacity, n_items))
        return false;
    *request = (CacheRequest){
        .id = ++cache->last_request_id,
        .items = request->items,
        .capacity = request->capacity,
        .n_items = n_items,
        .stage_size = step->n_experts,
    };
    for (size_t i = 0; i < n_items; i++) {
        request->items[i] = (RequestItem){.ref = step_ref(client->model, step, i)};
    }
    request_check(cache, request);
    TAILQ_INSERT_TAIL(&cache->turns, client, in_turn);
    return true;
}

void request_advance(CacheRequest *request, size_t stage, const uint32_t *released, size_t n_released) {
    if (stage > request->stage || request->revoked) {
        request->stage = stage;
        request->revoked = false;
        request_settle(request);
    }
    for (size_t i = 0; i < n_released; i++) {
        RequestItem *item = &request->items[stage * request->stage_size + released[i]];

        if (item->hold == HOLD_LEASE && item->charged)
            request->stage_bytes -= item->ref->slice->length;
        item->released = true;
        item_hold(item, HOLD_NONE);
    }
}

bool request_is_ready(const CacheRequest *request) {
    bool awaits_a_slice = false;

    if (!request->id)
        return true;
    for (size_t i = request->stage * request->stage_size; i < stage_end(request); i++) {
        if (request->items[i].hold != HOLD_LEASE)
            continue;
        if (request->items[i].ref->slice->state == SLICE_RESIDENT)
            return true;
        awaits_a_slice = true;
    }
    return !awaits_a_slice;
}

void request_revoke(CacheRequest *request) {
    request->revoked = true;
    request_settle(request);
}

void request_end(Cache *cache, CacheClient *client) {
    if (!client->request.id)
        return;
    client->request.id = 0;
    request_settle(&client->request);
    TAILQ_REMOVE(&cache->turns, client, in_turn);
}

/* The request's next item that needs a read, if the client is not too far behind. */
static RequestItem *request_next_item(CacheRequest *request) {
    for (; request->cursor < request->n_items; request->cursor++) {
        RequestItem *item = &request->items[request->cursor];

        if (item->hold != HOLD_NONE && item->ref->slice->state == SLICE_ABSENT) {
            uint64_t ahead = request->stage_bytes + (item->hold == HOLD_LEASE ? 0 : request->later_bytes);

            return ahead < READ_AHEAD_BYTES ? item : NULL;
        }
    }
    return NULL;
}

static bool start_read(Cache *cache, CacheClient *client, RequestItem *item, CacheRead *ret) {
    Slice *slice = item->ref->slice;
    CacheRequest *request = &client->request;
    bool leased = item->hold == HOLD_LEASE, growing = cache_is_growing(cache);

    if (!store_place(&cache->store, slice,
                     growing  ? EVICT_NOTHING
                     : leased ? EVICT_RESERVED
                              : EVICT_UNWANTED))
        return false;
    if (!item->charged)
        *(leased ? &request->stage_bytes : &request->later_bytes) += slice->length;
    item->charged = true;
    TAILQ_REMOVE(&cache->turns, client, in_turn);
    TAILQ_INSERT_TAIL(&cache->turns, client, in_turn);
    *ret = (CacheRead){.slice = slice, .client = client, .file = item->ref->file, .request_id = request->id};
    return true;
}

bool cache_next_read(Cache *cache, Hold least, CacheRead *ret) {
    CacheClient *client;

    cache->short_of_room = false;
    TAILQ_FOREACH (client, &cache->turns, in_turn) {
        RequestItem *item = request_next_item(&client->request);

        if (item && item->hold >= least && start_read(cache, client, item, ret))
            return true;
        /* Nobody may jump this queue, or small slices could starve a large one. */
        if (item && item->hold == HOLD_LEASE) {
            cache->short_of_room = true;
            break;
        }
    }
    return false;
}

void cache_read_done(Cache *cache, const CacheRead *read, int error) {
    CacheClient *client;

    store_loaded(&cache->store, read->slice, !error);
    if (!error)
        return;

    /* Others who wait for the slice try again, through their own descriptors. */
    TAILQ_FOREACH (client, &cache->turns, in_turn)
        if (client->request.id == read->request_id)
            client->request.error = error;
    cache_settle(cache);
}
