#include "cache/compaction.h"

#include "base/macros.h"

#define BYTES_PER_STEP (4 * MIB)
#define DEMAND_SHARE 8
#define DEMAND_SLICES 4

uint64_t compaction_pin_limit(const Cache *cache, uint64_t budget) {
    uint64_t reserve = budget / DEMAND_SHARE;
    const Model *model;

    TAILQ_FOREACH (model, &cache->store.models, link)
        reserve = MAX(reserve, DEMAND_SLICES * model->largest_block);
    return budget - MIN(budget, reserve);
}

static bool is_pinned(const Block *block) {
    return block->owner && ((const Slice *)block->owner)->n_pins;
}

static bool is_loading(const Block *block) {
    return block->owner && ((const Slice *)block->owner)->state == SLICE_LOADING;
}

/* Makes one hole from `block` up to at least `end`. NULL, with nothing evicted, if a read is in the way. */
static Block *clear(Store *store, Block *block, uint64_t end) {
    for (const Block *b = block; b && b->offset < end; b = TAILQ_NEXT(b, by_address))
        if (is_loading(b))
            return NULL;
    for (;; block = TAILQ_NEXT(block, by_address)) {
        if (block->owner)
            block = store_evict(store, block->owner);
        if (block->offset + block->size >= end)
            return block;
    }
}

static Block *next_with(Block *block, bool pinned) {
    while (block && is_pinned(block) != pinned)
        block = TAILQ_NEXT(block, by_address);
    return block;
}

static Compaction pack_pins(Store *store, char *arena) {
    Block *front = next_with(TAILQ_FIRST(&store->allocator.blocks), false), *stray = next_with(front, true);

    for (uint64_t copied = 0; stray;) {
        Block *following = next_with(TAILQ_NEXT(stray, by_address), true);
        Slice *slice = stray->owner;

        if (copied >= BYTES_PER_STEP)
            return COMPACTION_UNFINISHED;
        if (is_loading(stray) ||
            !(front = clear(store, front, MIN(front->offset + stray->size, stray->offset))))
            return COMPACTION_BLOCKED;
        copied += stray->size;
        store_move(store, slice, front, arena);
        front = next_with(slice->block, false);
        stray = front ? following : NULL;
    }
    store->pins_scattered = false;
    return COMPACTION_DONE;
}

static Compaction trim(Store *store, uint64_t budget) {
    Block *block = TAILQ_LAST(&store->allocator.blocks, BlockList);

    while (block->offset > budget)
        block = TAILQ_PREV(block, BlockList, by_address);
    /* Pins are within their limit and packed, so one out here is still being read. */
    if (!clear(store, block, store->allocator.capacity))
        return COMPACTION_BLOCKED;
    allocator_shrink(&store->allocator, budget);
    return COMPACTION_DONE;
}

Compaction compaction_step(Cache *cache, char *arena) {
    Store *store = &cache->store;
    bool too_large = store->allocator.capacity > cache->budget;

    if (!store->pins_scattered && !too_large)
        return COMPACTION_DONE;

    Compaction result = store->pins_scattered ? pack_pins(store, arena) : COMPACTION_DONE;
    if (result == COMPACTION_DONE && too_large)
        result = trim(store, cache->budget);
    cache_settle(cache);
    return result;
}
