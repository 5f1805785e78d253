#include "cache/scrub.h"

#include <string.h>

#include "cache/pages.h"
#include "cache/store.h"

#define BYTES_PER_TURN MIB

void cache_scrub(Cache *cache) {
    cache->scrub = (Scrub){.is_under_way = true};
    cache->allocator.marks[MARK_SCRUB] = NULL;
    cache->needs.another_turn = true;
}

bool cache_is_scrubbing(const Cache *cache) {
    return cache->scrub.is_under_way;
}

static Block *block_at_cursor(Cache *cache) {
    Block **mark = &cache->allocator.marks[MARK_SCRUB];
    Block *block = *mark ? *mark : TAILQ_FIRST(&cache->allocator.blocks);

    while (block->offset > cache->scrub.cursor)
        block = TAILQ_PREV(block, BlockList, by_address);
    while (block->offset + block->size <= cache->scrub.cursor)
        block = TAILQ_NEXT(block, by_address);
    return *mark = block;
}

/* Takes one step in the block at the cursor. Returns its cost in bytes, or 0 if the cursor must wait. */
static uint64_t step(Cache *cache) {
    Block *block = block_at_cursor(cache);
    Slice *slice = block->owner;
    uint64_t start = cache->scrub.cursor, end = block->offset + block->size;

    if (block->state == BLOCK_CHANGING || (slice && slice->n_in_flight))
        return 0;
    if (slice && slice->state != SLICE_RESIDENT) {
        store_evict(cache, slice);
        return READ_UNIT;
    }
    /* Whole pages go back to the system, which is quicker than clearing them. */
    if (block->state == BLOCK_HOLE && pages_release(cache, block, start, end, UINT64_MAX))
        return READ_UNIT;

    if (slice)
        start = block->offset + slice_data_size(slice);
    else if (block->state == BLOCK_HOLE)
        end = MIN(end, start + BYTES_PER_TURN);
    else
        start = end;
    memset(cache->arena + start, 0, end - start);
    cache->scrub.cursor = end;
    return MAX(end - start, READ_UNIT);
}

void scrub_tend(Cache *cache) {
    Scrub *scrub = &cache->scrub;
    bool slices_are_leaving = !TAILQ_EMPTY(&cache->removed) || !LIST_EMPTY(&cache->stale_files);
    uint64_t spent = 0, cost = 1;

    if (!scrub->is_under_way || (slices_are_leaving && !scrub->cursor))
        return;
    while (cost && spent < BYTES_PER_TURN && scrub->cursor < cache->allocator.size)
        spent += cost = step(cache);
    scrub->is_under_way = scrub->cursor < cache->allocator.size;
    cache->needs.another_turn |= cost;
}
