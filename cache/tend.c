/* The cache as a whole: its life, its budget, and the work that it does between events. */
#include <assert.h>
#include <stdlib.h>

#include "cache/background.h"
#include "cache/compaction.h"
#include "cache/models.h"

/* Debug builds check everything around every turn, unless that would make a large cache crawl. */
#define MOST_SLICES_CHECKED 4096

static bool passes_debug_check(const Cache *cache) {
    return !CHECK_CACHE || cache->n_linked > MOST_SLICES_CHECKED || cache_is_sane(cache);
}

Cache *cache_new(uint64_t budget, char *arena, CacheHooks hooks) {
    Cache *cache = calloc(1, sizeof(*cache));

    if (!cache)
        return NULL;
    cache->hooks = hooks;
    cache->arena = arena;
    allocator_init(&cache->allocator, budget);
    TAILQ_INIT(&cache->models);
    TAILQ_INIT(&cache->removed);
    TAILQ_INIT(&cache->busy);
    STAILQ_INIT(&cache->prior_updates);
    TAILQ_INIT(&cache->queues);
    TAILQ_INIT(&cache->line);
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

void cache_set_budget(Cache *cache, uint64_t budget) {
    /* The gaps that may be left among the pins depend on the budget. */
    cache->pins_scattered |= budget < cache_budget(cache);
    cache->allocator.limit = budget;
    restart_preloading(cache);
}

void cache_set_preload(Cache *cache, bool preload) {
    cache->preload = preload;
    restart_preloading(cache);
}

void cache_use_memory(Cache *cache, uint64_t committed) {
    uint64_t usable = MIN(committed, cache_budget(cache));

    if (cache->allocator.capacity < usable)
        allocator_grow(&cache->allocator, usable);
}

void cache_tend(Cache *cache) {
    bool crowded = cache->needs.room;

    assert(passes_debug_check(cache));
    cache->turn++;
    cache->needs = (CacheNeeds){.again_at = UINT64_MAX};
    models_tend(cache);
    background_tend(cache);
    compaction_tend(cache, crowded);
    assert(passes_debug_check(cache));
}

CacheNeeds cache_needs(const Cache *cache) {
    CacheNeeds needs = cache->needs;

    needs.another_turn |= cache->pins_changed;
    return needs;
}

CacheStats cache_stats(const Cache *cache) {
    return (CacheStats){
        .budget = cache_budget(cache),
        .capacity = cache->allocator.capacity,
        .free_bytes = cache->allocator.free_bytes,
        .resident_bytes = cache->resident_bytes,
        .pinned_blocks = cache->pinned_blocks,
        .evictions = cache->evictions,
        .compacted_bytes = cache->compacted_bytes,
    };
}
