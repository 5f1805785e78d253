#include "cache/pages.h"

#include "base/clock.h"

#define MOST_AHEAD GIB
/* Clients that have read nothing for so long are taken to be idle. */
#define REST (500 * MILLISECOND)
#define BACKGROUND_AHEAD (32 * MIB)

uint64_t pages_for_prefetch(const Cache *cache) {
    return cache_unpinned(cache) / 4;
}

/* Holes that are too small for some slice do not count. Memory that is on its way does. */
static bool has_spare(const Cache *cache, uint64_t wanted) {
    const Allocator *allocator = &cache->allocator;
    uint64_t spare = allocator->bytes[BLOCK_CHANGING];

    for (const Block *hole = allocator_first(allocator, BLOCK_HOLE, 2 * cache->largest_block);
         hole && spare < wanted; hole = allocator_next(allocator, hole))
        spare += hole->size;
    return spare >= wanted;
}

bool pages_are_running_out(const Cache *cache) {
    return !has_spare(cache, BACKGROUND_AHEAD);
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

void pages_note_time(Cache *cache, uint64_t now) {
    Pages *pages = &cache->pages;
    uint64_t rests_at = 0;
    const ReadQueue *queue;

    TAILQ_FOREACH (queue, &cache->queues, link)
        rests_at = MAX(rests_at, queue->demand_at + REST);
    pages->is_resting = now >= rests_at;
    if (!pages->is_resting && pages->expects_reads && cache_may_grow(cache))
        cache->needs.again_at = MIN(cache->needs.again_at, rests_at);
}

MemoryNeed pages_need_ahead(const Cache *cache) {
    uint64_t wanted = MIN(bytes_lacking(cache), cache->pages.is_resting ? UINT64_MAX : MOST_AHEAD);

    return cache->pages.expects_reads && !has_spare(cache, wanted) ? MEMORY_WELCOME : MEMORY_UNWANTED;
}

static PageRange range_of(Block *block, bool is_sweep) {
    return (PageRange){block->offset, block->size, is_sweep, block};
}

/* The smallest gap is filled first, from its start, so that the memory joins up again. Pages that are being
 * released still count, or the arena could exceed its budget. */
bool cache_next_commit(Cache *cache, uint64_t most, PageRange *ret) {
    Allocator *allocator = &cache->allocator;
    uint64_t held = allocator->size - allocator->bytes[BLOCK_ABSENT];
    Block *block = held < cache_budget(cache) ? allocator_first(allocator, BLOCK_ABSENT, 0) : NULL;

    if (!block)
        return false;

    cache->pages.is_trimmed = false;

    uint64_t end = block->offset + MIN(MIN(most, block->size), cache_budget(cache) - held);
    if (align_down(end, cache->pages.size) > block->offset)
        end = align_down(end, cache->pages.size);
    block = allocator_begin_change(allocator, block, block->offset, end);
    if (block)
        *ret = range_of(block, false);
    return block;
}

bool cache_next_release(Cache *cache, PageRange *ret) {
    bool is_sweep = LIST_EMPTY(&cache->pages.to_release);
    Block *block = LIST_FIRST(is_sweep ? &cache->pages.to_sweep : &cache->pages.to_release);

    if (!block)
        return false;
    LIST_REMOVE(block, in_bin);
    *ret = range_of(block, is_sweep);
    return true;
}

void cache_pages_done(Cache *cache, const PageRange *range, bool has_memory) {
    allocator_settle(&cache->allocator, range->block, has_memory ? BLOCK_HOLE : BLOCK_ABSENT);
    /* A commit that was under way at a trim must not outlast it. */
    cache->pages.trims |= has_memory && (cache->pages.is_trimmed || cache->pages.is_unused);
}

void cache_commit_all(Cache *cache) {
    for (PageRange range; cache_next_commit(cache, UINT64_MAX, &range);)
        cache_pages_done(cache, &range, true);
}

Block *pages_release(Cache *cache, Block *hole, uint64_t start, uint64_t end, uint64_t most) {
    uint64_t page = cache->pages.size, hole_end = hole->offset + hole->size;
    const Block *before = TAILQ_PREV(hole, BlockList, by_address), *after = TAILQ_NEXT(hole, by_address);
    /* A budget that is no multiple of a page leaves part of one. */
    bool starts_page = start <= hole->offset && before && before->state == BLOCK_ABSENT;
    bool ends_page = end >= hole_end && (!after || after->state == BLOCK_ABSENT);

    start = starts_page ? hole->offset : align_up(MAX(start, hole->offset), page);
    end = ends_page ? hole_end : align_down(MIN(end, hole_end), page);
    if (start >= end || !most)
        return NULL;
    start = MAX(start, align_down(end - MIN(end, most), page));

    Block *block = allocator_begin_change(&cache->allocator, hole, start, end);
    if (!block)
        return NULL;
    after = TAILQ_NEXT(block, by_address);
    cache->pages.is_cut_up |= after && (after->state == BLOCK_HOLE || after->state == BLOCK_TAKEN);
    LIST_INSERT_HEAD(&cache->pages.to_release, block, in_bin);
    return block;
}

void cache_trim(Cache *cache) {
    cache->pages.trims = cache->pages.is_trimmed = cache->needs.another_turn = true;
    cache->pages.expects_reads = false;
}

void pages_trim_if_unused(Cache *cache) {
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link)
        if (!TAILQ_EMPTY(&model->clients))
            return;
    cache->pages.is_unused = true;
    cache_trim(cache);
}

void cache_sweep(Cache *cache) {
    Allocator *allocator = &cache->allocator;

    for (Block *block;
         (block = allocator_first(allocator, BLOCK_ABSENT, 0)) &&
         (block = allocator_begin_change(allocator, block, block->offset, block->offset + block->size));)
        LIST_INSERT_HEAD(&cache->pages.to_sweep, block, in_bin);
}
