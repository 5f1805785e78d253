#include "cache/prefetch.h"

#include "base/array.h"
#include "cache/pages.h"
#include "cache/store.h"

/* One layer of a long prompt may take as long as several tokens of another client. */
#define LIFE_TOKENS 16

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
    for (size_t i = 0; i < n && prefetch->blocks < pages_for_prefetch(cache); i++) {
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

static bool is_chosen(const SliceRef *ref, const Step *step) {
    uint32_t expert = ref->expert - ref->model->layout->groups[ref->group].first_expert;

    for (size_t i = 0; i < MIN(step->n_experts, REQUEST_WINDOW); i++)
        if (step->experts[i] == expert)
            return true;
    return false;
}

void prefetch_end(CacheClient *client, const Step *step) {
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

void prefetches_expire(Cache *cache) {
    for (CacheClient *client; (client = TAILQ_FIRST(&cache->prefetching)) &&
                              cache->tokens > client->prefetch.made_at + LIFE_TOKENS;)
        prefetch_end(client, NULL);
}

GuessCounts cache_client_take_guesses(CacheClient *client) {
    GuessCounts counts = client->guesses;

    client->guesses = (GuessCounts){0};
    return counts;
}

Wish prefetch_next_wish(ReadOwner *owner) {
    Prefetch *prefetch = &owner->client->prefetch;

    for (; owner->prefetch_cursor < prefetch->n_items; owner->prefetch_cursor++) {
        PrefetchItem *item = &prefetch->items[owner->prefetch_cursor];
        const Slice *slice = item->ref->slice;

        if (owner_reads(owner, item->ref) && !slice->failed &&
            (item->was_placed ? slice_is_partial(slice) : slice_needs_read(slice)))
            return (Wish){.ref = item->ref, .class = prefetch->is_certain ? READ_AHEAD : READ_GUESS};
    }
    return (Wish){0};
}

bool prefetch_place(ReadOwner *owner, const Wish *wish, bool may_evict) {
    Cache *cache = owner->client->model->cache;
    Prefetch *prefetch = &owner->client->prefetch;
    PrefetchItem *item = &prefetch->items[owner->prefetch_cursor];
    Slice *slice = wish->ref->slice;

    item->was_placed = store_place(cache, slice, may_evict ? EVICT_UNWANTED : EVICT_NOTHING,
                                   &(RoomSearch){.price_limit = item->chance}) == PLACED;
    if (item->was_placed)
        cache->pages.expects_reads = true;
    else if (may_evict)
        owner->prefetch_cursor = prefetch->n_items;
    return item->was_placed;
}
