#include "cache/clients.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "cache/background.h"
#include "cache/models.h"
#include "cache/queues.h"
#include "cache/reclaim.h"
#include "cache/store.h"

/* One layer of a long prompt may take as long as several tokens of another client. */
#define LIFE_TOKENS 16

static bool is_chosen(const SliceRef *ref, const Step *step) {
    uint32_t expert = ref->expert - ref->model->layout->groups[ref->group].first_expert;

    for (size_t i = 0; i < MIN(step->n_experts, REQUEST_WINDOW); i++)
        if (step->experts[i] == expert)
            return true;
    return false;
}

/* Ends the client's prefetch. `step`, unless NULL, is the decision that it was meant to foresee. */
static void prefetch_end(CacheClient *client, const Step *step) {
    Cache *cache = client->model->cache;
    Prefetch *prefetch = &client->prefetch;

    if (!prefetch->n_items)
        return;
    for (const PrefetchItem *item = prefetch->items; item < prefetch->items + prefetch->n_items; item++) {
        item->ref->slice->expected = 0;
        if (item->was_placed && !prefetch->is_certain)
            (*(step && is_chosen(item->ref, step) ? &client->guesses.used : &client->guesses.wasted))++;
    }
    prefetch->n_items = prefetch->blocks = 0;
    TAILQ_REMOVE(&cache->prefetching, client, in_prefetching);
    cache->price_round++;
}

/* Ends those of clients that have fallen silent while others went on. */
static void prefetches_expire(Cache *cache) {
    for (CacheClient *client; (client = TAILQ_FIRST(&cache->prefetching)) &&
                              cache->tokens > client->prefetch.made_at + LIFE_TOKENS;)
        prefetch_end(client, NULL);
}

static void add_item(CacheClient *client, uint32_t part, uint32_t expert, float chance) {
    Prefetch *prefetch = &client->prefetch;
    SliceRef *ref = store_link(client->model, prefetch->group, part, expert);

    if (!ref)
        return;
    prefetch->items[prefetch->n_items++] = (PrefetchItem){ref, chance};
    prefetch->blocks += slice_block_size(ref->slice);
    ref->slice->expected = (uint8_t)MAX(ref->slice->expected, chance * UINT8_MAX);
}

void cache_client_prefetch(CacheClient *client, const Step *step, const float *chances) {
    Cache *cache = client->model->cache;
    Prefetch *prefetch = &client->prefetch;
    size_t n = MIN(step->n_experts * step->n_parts, REQUEST_WINDOW);

    prefetch_end(client, NULL);
    if (client->yielding || !RESERVE(prefetch->items, prefetch->capacity, n))
        return;
    prefetch->group = step->group;
    prefetch->is_certain = !chances;
    prefetch->made_at = cache->tokens;
    /* A layer is read in the order of its use, and guesses with the likeliest first. */
    for (size_t i = 0; i < n && prefetch->blocks < cache_prefetch_room(cache); i++) {
        size_t index = chances ? i / step->n_parts : i % step->n_experts;
        uint32_t part = step->parts[chances ? i % step->n_parts : i / step->n_experts];

        if (!model_has_in_memory(client->model, step->group, part, step->experts[index]))
            add_item(client, part, step->experts[index], chances ? chances[index] : 1);
    }
    if (prefetch->n_items)
        TAILQ_INSERT_TAIL(&cache->prefetching, client, in_prefetching);
    for (size_t i = 0; i < client->n_owners; i++)
        client->owners[i].prefetch_cursor = 0;
    cache->price_round++;
}

GuessCounts cache_client_take_guesses(CacheClient *client) {
    GuessCounts counts = client->guesses;

    client->guesses = (GuessCounts){0};
    return counts;
}

WantedRead prefetch_next_read(ReadOwner *owner) {
    Prefetch *prefetch = &owner->client->prefetch;

    for (; owner->prefetch_cursor < prefetch->n_items; owner->prefetch_cursor++) {
        PrefetchItem *item = &prefetch->items[owner->prefetch_cursor];
        const Slice *slice = item->ref->slice;

        if (owner_reads(owner, item->ref) && !slice->failed &&
            (item->was_placed ? slice_is_partial(slice) : slice_needs_read(slice)))
            return (WantedRead){.ref = item->ref, .class = prefetch->is_certain ? READ_AHEAD : READ_GUESS};
    }
    return (WantedRead){0};
}

bool prefetch_place(ReadOwner *owner, const WantedRead *wanted, bool may_evict) {
    Cache *cache = owner->client->model->cache;
    Prefetch *prefetch = &owner->client->prefetch;
    PrefetchItem *item = &prefetch->items[owner->prefetch_cursor];
    Slice *slice = wanted->ref->slice;

    item->was_placed = store_place(cache, slice, may_evict ? EVICT_UNWANTED : EVICT_NOTHING,
                                   &(RoomSearch){.price_limit = item->chance}) == PLACED;
    if (item->was_placed)
        cache->growth.expects_reads = true;
    else if (may_evict)
        owner->prefetch_cursor = prefetch->n_items;
    return item->was_placed;
}

static void client_free(CacheClient *client) {
    for (size_t i = 0; i < client->n_owners; i++)
        queues_detach(client->model->cache, &client->owners[i]);
    free(client->request.experts);
    free(client->request.released);
    free(client->request.window);
    free(client->prefetch.items);
    free(client->owner_of_file);
    free(client->owners);
    free(client);
}

/* NULL when out of memory. */
static ReadOwner *owner_for(CacheClient *client, const ReadLimits *device) {
    ReadOwner *owner = client->owners;

    for (; owner < client->owners + client->n_owners; owner++)
        if (owner->queue->limits == device)
            return owner;
    owner->client = client;
    if (!queues_attach(client->model->cache, owner, device))
        return NULL;
    client->n_owners++;
    return owner;
}

CacheClient *cache_client_new(Model *model, const ReadLimits *const *devices, void *userdata) {
    size_t n_files = model->layout->n_files;
    CacheClient *client = malloc(sizeof(*client));

    if (!client)
        return NULL;
    *client = (CacheClient){
        .model = model,
        .userdata = userdata,
        .policy = policy_new(model->layout),
        .owners = calloc(n_files, sizeof(ReadOwner)),
        .owner_of_file = calloc(n_files, sizeof(ReadOwner *)),
    };

    bool made = client->policy && client->owners && client->owner_of_file;
    for (size_t i = 0; made && i < n_files; i++)
        made = !devices[i] || (client->owner_of_file[i] = owner_for(client, devices[i]));
    if (!made) {
        free(client->policy);
        client_free(client);
        return NULL;
    }
    if (TAILQ_EMPTY(&model->clients)) {
        memset(model->parts_in_use, 0, model->layout->n_groups * sizeof(uint16_t));
        model->bytes_in_use = 0;
    }
    model->cache->reclaim.is_unused = false;
    TAILQ_INSERT_TAIL(&model->clients, client, in_model);
    LIST_INSERT_HEAD(&model->by_age, client, in_age);
    /* Pins that could not be read before may be readable through this client's descriptors. */
    model->pins_lost = model->cache->pins_changed = true;
    return client;
}

void cache_client_free(CacheClient *client) {
    Model *model = client->model;

    cache_request_end(client);
    prefetch_end(client, NULL);
    LIST_REMOVE(client, in_age);
    TAILQ_REMOVE(&model->clients, client, in_model);
    if (TAILQ_EMPTY(&model->clients))
        cache_model_cancel_loads(model);
    model_absorb(model, client->policy);
    client_free(client);
    reclaim_trim_if_unused(model->cache);
}

/* An engine may ask for the parts one by one, and any of them may live on a GPU instead. */
static bool note_decision(CacheClient *client, const Step *step) {
    uint32_t parts = 0;

    for (size_t i = 0; i < step->n_parts; i++)
        parts |= 1U << step->parts[i];

    bool continues =
        client->decided_parts && step->group == client->decided_group && !(parts & client->decided_parts);
    client->decided_group = step->group;
    client->decided_parts = continues ? client->decided_parts | parts : parts;
    return !continues;
}

bool cache_client_observe(CacheClient *client, const Step *step) {
    Model *model = client->model;

    background_note_use(model, step);
    if (step->group == client->prefetch.group)
        prefetch_end(client, step);
    if (!note_decision(client, step))
        return false;
    model->cache->price_round++;
    model->cache->tokens += 1.0 / (double)model->layout->n_groups;
    prefetches_expire(model->cache);
    policy_observe(client->policy, step, model->cache->tokens);
    TAILQ_REMOVE(&model->clients, client, in_model);
    TAILQ_INSERT_HEAD(&model->clients, client, in_model);
    return true;
}

uint32_t cache_client_misses(const CacheClient *client, const Step *step, size_t index) {
    const Model *model = client->model;
    uint32_t expert = model->layout->groups[step->group].first_expert + step->experts[index], misses = 0;
    unsigned present = model->resident_parts[expert] | model->layout->experts[expert].parts_in_memory;

    for (size_t i = 0; i < step->n_parts && !model->is_mapped; i++)
        misses += !(present >> step->parts[i] & 1);
    return misses;
}
