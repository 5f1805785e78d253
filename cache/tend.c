/* The cache as a whole: its life, its budget, and the work that it does between events. */
#include <assert.h>
#include <stdlib.h>

#include "cache/background.h"
#include "cache/compaction.h"
#include "cache/models.h"
#include "cache/pages.h"
#include "cache/reclaim.h"
#include "cache/scrub.h"

/* Debug builds check everything around every turn, unless that would make a large cache crawl. */
#define MOST_SLICES_CHECKED 4096

static bool passes_debug_check(const Cache *cache) {
    return !CHECK_CACHE || cache->n_linked > MOST_SLICES_CHECKED || cache_is_sane(cache);
}

Cache *cache_new(uint64_t size, uint64_t page, char *arena, CacheHooks hooks) {
    Cache *cache = calloc(1, sizeof(*cache));

    if (!cache || !allocator_init(&cache->allocator, size)) {
        free(cache);
        return NULL;
    }
    cache->hooks = hooks;
    cache->arena = arena;
    cache->sizes = (ArenaSizes){size, size};
    cache->pages.size = page;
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
        cache_tend(cache);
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
    bool has_grown = sizes.budget > cache_budget(cache);

    /* The gaps that may be left among the pins depend on the budget. */
    cache->pins_scattered |= sizes.budget < cache_budget(cache);
    cache->sizes = sizes;
    models_weigh(cache);
    if (has_grown)
        restart_preloading(cache);
}

void cache_set_preload(Cache *cache, bool preload) {
    cache->preload = preload;
    restart_preloading(cache);
}

void cache_tend(Cache *cache) {
    bool crowded = cache->needs.room;

    assert(passes_debug_check(cache));
    cache->price_round++;
    cache->needs = (CacheNeeds){.again_at = UINT64_MAX};
    models_tend(cache);
    background_tend(cache);
    compaction_tend(cache, crowded);
    reclaim_tend(cache);
    scrub_tend(cache);
    assert(passes_debug_check(cache));
}

CacheNeeds cache_needs(const Cache *cache) {
    CacheNeeds needs = cache->needs;

    needs.another_turn |= cache->pins_changed;
    needs.memory = cache_may_grow(cache) ? MAX(needs.memory, pages_need_ahead(cache)) : MEMORY_UNWANTED;
    return needs;
}

CacheStats cache_stats(const Cache *cache) {
    return (CacheStats){
        .budget = cache_budget(cache),
        .target = cache->sizes.target,
        .capacity = cache_capacity(cache),
        .free_bytes = cache->allocator.bytes[BLOCK_HOLE],
        .unpinned = cache_unpinned(cache),
        .pins_give_way = cache->pins_give_way,
        .resident_bytes = cache->resident_bytes,
        .pinned_blocks = cache->pinned_blocks,
        .evictions = cache->evictions,
        .compacted_bytes = cache->compacted_bytes,
    };
}
