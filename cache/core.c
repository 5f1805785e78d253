/* The cache as a whole: its life, its sizes, its turn, and the check of its rules. */
#include <assert.h>
#include <stdlib.h>

#include "cache/background.h"
#include "cache/compaction.h"
#include "cache/growth.h"
#include "cache/models.h"
#include "cache/reclaim.h"
#include "cache/store.h"

/* Debug builds check everything around every turn, unless that would make a large cache crawl. */
#define MOST_SLICES_CHECKED 4096

/* The rules of objects.h are checked by working every sum out again. Holds and pieces are counted once
 * from the slices, and once from those who hold or read them. */
typedef struct {
    uint64_t leases, reservations, in_flight, linked, pinned_blocks;
} Balance;

static bool ref_is_sane(const SliceRef *ref, Balance *balance) {
    const Model *model = ref->model;
    const Slice *slice = ref->slice;
    uint64_t generation, offset;
    bool shown = directory_look_up(&model->directory[ref - model->refs], &generation, &offset);

    if (slice->refs == ref) {
        uint32_t n_refs = 0, n_pins = 0;

        for (const SliceRef *other = ref; other; other = other->next) {
            n_refs++;
            n_pins += other->pinned;
        }
        if (n_refs != slice->n_refs || n_pins != slice->n_pins)
            return false;
        balance->leases += slice->n_leases;
        balance->reservations += slice->n_reservations;
    }
    return slice_is_sane(slice) && shown == (slice->state == SLICE_RESIDENT) &&
           shown == (model->resident_parts[ref->expert] >> ref->part & 1) &&
           (!shown || offset == slice->block->offset + slice->offset % READ_UNIT);
}

static bool request_is_sane(const CacheRequest *request, Balance *balance) {
    uint64_t stage_bytes = 0, later_bytes = 0;

    for (size_t number = request->first; request->id && number < request->end; number++) {
        const RequestItem *item = &request->window[number % REQUEST_WINDOW];

        balance->leases -= item->hold == HOLD_LEASE;
        balance->reservations -= item->hold == HOLD_RESERVATION;
        if (item->charged)
            *(item->later ? &later_bytes : &stage_bytes) += item->ref->slice->length;
    }
    return stage_bytes == request->stage_bytes && later_bytes == request->later_bytes;
}

static bool model_is_sane(const Model *model, Balance *balance) {
    uint64_t resident = 0, pinned = 0;
    const CacheClient *client;

    for (const SliceRef *ref = model->last_linked; ref; ref = ref->earlier) {
        uint64_t bytes = ref->slice->state >= SLICE_MOVING ? ref->slice->length : 0;

        if (!ref_is_sane(ref, balance))
            return false;
        resident += bytes;
        pinned += ref->pinned ? bytes : 0;
        balance->linked++;
    }
    TAILQ_FOREACH (client, &model->clients, in_model)
        if (!request_is_sane(&client->request, balance))
            return false;
    return resident == model->resident_bytes && pinned == model->pinned_resident_bytes;
}

static bool blocks_are_sane(const Cache *cache, Balance *balance) {
    uint64_t resident = 0, pinned = 0;
    const Block *block;

    TAILQ_FOREACH (block, &cache->allocator.blocks, by_address) {
        const Slice *slice = block->owner;

        if (!slice || block == cache->compaction.source)
            continue;
        if (slice->block != block || (slice->state != SLICE_MOVING && block->size < slice_block_size(slice)))
            return false;
        resident += slice->state >= SLICE_MOVING ? slice->length : 0;
        pinned += slice->n_pins ? slice_block_size(slice) : 0;
        balance->in_flight += slice->state == SLICE_LOADING ? slice->n_in_flight - slice->n_abandoned : 0;
    }
    return resident == cache->resident_bytes && pinned == cache->pinned_placed &&
           allocator_is_sane(&cache->allocator);
}

bool cache_is_sane(const Cache *cache) {
    Balance balance = {0};
    bool sane = blocks_are_sane(cache, &balance);
    const ReadQueue *queue;
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link) {
        sane &= model_is_sane(model, &balance);
        balance.pinned_blocks += model->pinned_blocks;
    }
    TAILQ_FOREACH (model, &cache->removed, link)
        sane &= model_is_sane(model, &balance);
    TAILQ_FOREACH (queue, &cache->queues, link) {
        sane &= !queue->n_in_flight == !queue->bytes_in_flight && !queue->n_in_flight == !queue->busy_blocks;
        balance.in_flight -= queue->n_in_flight;
    }
    return sane && !balance.leases && !balance.reservations && !balance.in_flight &&
           balance.linked == cache->n_linked && balance.pinned_blocks == cache->pinned_blocks;
}

static bool passes_debug_check(const Cache *cache) {
    return !CHECK_CACHE || cache->n_linked > MOST_SLICES_CHECKED || cache_is_sane(cache);
}

Cache *cache_new(uint64_t span, uint64_t page, char *arena, CacheHooks hooks) {
    Cache *cache = calloc(1, sizeof(*cache));

    if (!cache || !allocator_init(&cache->allocator, span)) {
        free(cache);
        return NULL;
    }
    cache->hooks = hooks;
    cache->arena = arena;
    cache->arena_limit = cache->arena_size = span;
    cache->page_size = page;
    cache->pin_room = UINT64_MAX;
    TAILQ_INIT(&cache->models);
    TAILQ_INIT(&cache->removed);
    TAILQ_INIT(&cache->busy);
    STAILQ_INIT(&cache->prior_updates);
    TAILQ_INIT(&cache->queues);
    TAILQ_INIT(&cache->line);
    TAILQ_INIT(&cache->prefetching);
    return cache;
}

void cache_free(Cache *cache) {
    if (!cache)
        return;
    while (!TAILQ_EMPTY(&cache->removed) || cache->compaction.source)
        cache_work(cache);
    assert(TAILQ_EMPTY(&cache->models) && TAILQ_EMPTY(&cache->queues) && !cache->files);
    allocator_deinit(&cache->allocator);
    free(cache);
}

static void restart_preloading(Cache *cache) {
    Model *model;

    TAILQ_FOREACH (model, &cache->models, link) {
        background_cancel(model, BACKGROUND_PRELOAD);
        if (!TAILQ_EMPTY(&model->clients))
            background_preload_from(model, 0);
    }
}

void cache_set_sizes(Cache *cache, ArenaSizes sizes) {
    bool has_grown = sizes.size > cache->arena_size;

    /* The gaps that may be left among the pins depend on the arena's size. */
    cache->pins_scattered |= sizes.size < cache->arena_size;
    cache->arena_limit = sizes.limit;
    cache->arena_size = sizes.size;
    cache->arena_least = sizes.least;
    models_weigh(cache);
    if (has_grown)
        restart_preloading(cache);
}

void cache_set_preload(Cache *cache, bool preload) {
    cache->preload = preload;
    restart_preloading(cache);
}

void cache_work(Cache *cache) {
    bool crowded = cache->needs.room;

    assert(passes_debug_check(cache));
    cache->price_round++;
    cache->needs = (CacheNeeds){.again_at = UINT64_MAX};
    models_work(cache);
    background_work(cache);
    compaction_work(cache, crowded);
    reclaim_work(cache);
    assert(passes_debug_check(cache));
}

CacheNeeds cache_needs(const Cache *cache) {
    CacheNeeds needs = cache->needs;

    needs.another_turn |= cache->pins_changed;
    needs.memory = cache_may_grow(cache) ? MAX(needs.memory, growth_need_ahead(cache)) : MEMORY_UNWANTED;
    return needs;
}

CacheStats cache_stats(const Cache *cache) {
    return (CacheStats){
        .size = cache->arena_size,
        .limit = cache->arena_limit,
        .committed = cache_committed(cache),
        .free_bytes = cache->allocator.bytes[BLOCK_HOLE],
        .unpinned = cache_unpinned(cache),
        .pins_give_way = cache->pins_give_way,
        .resident_bytes = cache->resident_bytes,
        .pinned_blocks = cache->pinned_blocks,
        .evictions = cache->evictions,
        .compacted_bytes = cache->compacted_bytes,
    };
}
