#include "cache/growth.h"

#include "base/clock.h"

/* With less, a burst of misses would catch up with the commits. More would keep a processor from the
 * clients for longer, for memory that a short run may never use. */
#define MOST_AHEAD GIB
/* Clients that have read nothing for so long are taken to be idle. It outlasts the gap between two tokens. */
#define REST (500 * MILLISECOND)
/* Nobody waits for background reads, so they need only a few commits in hand. */
#define BACKGROUND_AHEAD (32 * MIB)

/* Holes that are too small for some slice do not count. Memory that is on its way does. */
static bool has_free(const Cache *cache, uint64_t wanted) {
    const Allocator *allocator = &cache->allocator;
    uint64_t bytes = allocator->bytes[BLOCK_CHANGING];

    for (const Block *hole = allocator_first(allocator, BLOCK_HOLE, 2 * cache->largest_block);
         hole && bytes < wanted; hole = allocator_next(allocator, hole))
        bytes += hole->size;
    return bytes >= wanted;
}

bool growth_is_behind(const Cache *cache) {
    return !has_free(cache, BACKGROUND_AHEAD);
}

/* Parts that no client has asked for may be on a GPU. */
static uint64_t bytes_lacking(const Cache *cache) {
    uint64_t lacking = 0;
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link) {
        uint64_t in_use = MIN(model->bytes_in_use, model->layout->bytes);

        lacking += TAILQ_EMPTY(&model->clients) || model->is_mapped
                       ? 0
                       : in_use - MIN(in_use, model->resident_bytes);
    }
    return lacking;
}

void growth_note_time(Cache *cache, uint64_t now) {
    Growth *growth = &cache->growth;
    uint64_t rests_at = 0;
    const ReadQueue *queue;

    TAILQ_FOREACH (queue, &cache->queues, link)
        rests_at = MAX(rests_at, queue->demand_at + REST);
    growth->is_resting = now >= rests_at;
    if (!growth->is_resting && growth->expects_reads && cache_may_grow(cache))
        cache->needs.again_at = MIN(cache->needs.again_at, rests_at);
}

MemoryNeed growth_need_ahead(const Cache *cache) {
    uint64_t wanted = MIN(bytes_lacking(cache), cache->growth.is_resting ? UINT64_MAX : MOST_AHEAD);

    return cache->growth.expects_reads && !has_free(cache, wanted) ? MEMORY_WELCOME : MEMORY_UNWANTED;
}

/* The smallest gap is filled first, from its start, so that the memory joins up again. Pages that are being
 * released still count, or the arena could exceed its size. */
bool cache_next_commit(Cache *cache, uint64_t most, PageRange *ret) {
    Allocator *allocator = &cache->allocator;
    uint64_t held = allocator->span - allocator->bytes[BLOCK_ABSENT];
    Block *block = held < cache->arena_size ? allocator_first(allocator, BLOCK_ABSENT, 0) : NULL;

    if (!block)
        return false;

    cache->reclaim.is_trimmed = false;

    uint64_t end = block->offset + MIN(MIN(most, block->size), cache->arena_size - held);
    if (align_down(end, cache->page_size) > block->offset)
        end = align_down(end, cache->page_size);
    block = allocator_begin_change(allocator, block, block->offset, end);
    if (block)
        *ret = (PageRange){block->offset, block->size, false, block};
    return block;
}

void cache_pages_done(Cache *cache, const PageRange *range, bool has_memory) {
    allocator_settle(&cache->allocator, range->block, has_memory ? BLOCK_HOLE : BLOCK_ABSENT);
    /* A commit that was under way at a trim must not outlast it. */
    cache->reclaim.trims |= has_memory && (cache->reclaim.is_trimmed || cache->reclaim.is_unused);
}

void cache_commit_all(Cache *cache) {
    for (PageRange range; cache_next_commit(cache, UINT64_MAX, &range);)
        cache_pages_done(cache, &range, true);
}
