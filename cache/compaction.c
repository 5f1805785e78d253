#include "cache/compaction.h"

#include <string.h>

#include "cache/background.h"
#include "cache/store.h"

#define BYTES_PER_TURN MIB
#define BLOCKS_PER_TURN 2048
/* Closing a gap that the last pin does not fit moves every pin behind it. So such gaps are left, up to
 * this part of the unpinned arena. */
#define GAP_SHARE 8

/* One call of compaction_work(). */
typedef struct {
    Cache *cache;
    Hold respected; /* the weakest hold that keeps a slice where it is; HOLD_NONE if none does */
    int blocks_left;
    int64_t bytes_left;
} Packing;

static bool is_pin(const Block *block) {
    const Slice *slice = block->owner;

    return slice && slice->n_pins && slice->state == SLICE_RESIDENT;
}

/* A gap ends at one of these. */
static bool is_wall(const Block *block) {
    return is_pin(block) || block->state == BLOCK_ABSENT || block->state == BLOCK_CHANGING;
}

static bool must_stay(const Packing *packing, const Block *block) {
    const Slice *slice = block->owner;

    return slice && (slice->n_in_flight || (slice->n_leases && packing->respected != HOLD_NONE) ||
                     (slice->n_reservations && packing->respected == HOLD_RESERVATION));
}

/* The blocks overlap only if the new one lies before the old one, so copying forwards is always right. */
static void go_on_moving(Packing *packing) {
    Cache *cache = packing->cache;
    Compaction *compaction = &cache->compaction;
    Slice *slice = compaction->source->owner;
    uint64_t size = slice_block_size(slice), n = MIN(size - compaction->copied, 2 * BYTES_PER_TURN);

    /* The block's end may hold an earlier slice's bytes, which must not escape a scrub. */
    memmove(cache->arena + slice->block->offset + compaction->copied,
            cache->arena + compaction->source->offset + compaction->copied,
            MIN(n, slice_data_size(slice) - MIN(slice_data_size(slice), compaction->copied)));
    compaction->copied += n;
    cache->compacted_bytes += n;
    packing->bytes_left -= (int64_t)n;
    if (compaction->copied < size)
        return;

    bool has_stepped_aside = slice->block->offset > compaction->source->offset;
    allocator_settle(&cache->allocator, compaction->source, BLOCK_HOLE);
    compaction->source = NULL;
    if (slice->block->size < size)
        allocator_extend(&cache->allocator, slice->block, size);
    if (!has_stepped_aside)
        cache->allocator.marks[MARK_FRONT] = slice->block;
    store_transfer_done(cache, slice, true);
}

static void begin_move(Cache *cache, Block *source, Block *hole) {
    Slice *slice = source->owner;

    store_begin_move(slice);
    slice->block =
        allocator_take_from(&cache->allocator, hole, MIN(hole->size, slice_block_size(slice)), slice);
    cache->compaction.source = source;
    cache->compaction.copied = 0;
}

/* Starts to move a slice out of the blocks from `gap` up to `end`, if a hole behind them has room for it.
 * Each pin that moves leaves such a hole, so packing evicts little while nobody else needs the memory. */
static bool step_aside(Packing *packing, Block *gap, uint64_t end) {
    Allocator *allocator = &packing->cache->allocator;

    while (gap->offset < end && !gap->owner)
        gap = TAILQ_NEXT(gap, by_address);

    const Slice *slice = gap->offset < end ? gap->owner : NULL;
    if (!slice || slice->state != SLICE_RESIDENT || packing->respected != HOLD_RESERVATION)
        return false;
    for (Block *hole = allocator_first(allocator, BLOCK_HOLE, gap->size); hole && packing->blocks_left > 0;
         hole = allocator_next(allocator, hole), packing->blocks_left--)
        if (hole->offset >= end && hole->size >= gap->size) {
            begin_move(packing->cache, gap, hole);
            return true;
        }
    return false;
}

/* Empties the blocks from `gap` up to `end`, and starts to move the pin there. If that is less than the pin
 * needs, the pin lies at `end`. */
static void move_pin(Packing *packing, Block *pin, Block *gap, uint64_t end) {
    Cache *cache = packing->cache;

    for (;; gap = TAILQ_NEXT(gap, by_address), packing->blocks_left--) {
        if (gap->owner)
            gap = store_evict(cache, gap->owner);
        if (gap->offset + gap->size >= end)
            break;
    }
    begin_move(cache, pin, gap);
}

/* What is left behind the pins must still hold the largest slice. */
static uint64_t gaps_allowed(const Cache *cache) {
    uint64_t unpinned = cache_unpinned(cache);

    return MIN(unpinned / GAP_SHARE, unpinned - MIN(unpinned, cache->largest_block));
}

/* Deals with the gap at `front`. It returns false if a slice that must stay is in the way. */
static bool fill_gap(Packing *packing, Block *front, Block *last_pin) {
    Compaction *compaction = &packing->cache->compaction;
    uint64_t end = front->offset + last_pin->size;
    Block *after = front, *mover = last_pin;
    bool blocked = false;

    for (; after->offset < end && !is_wall(after);
         after = TAILQ_NEXT(after, by_address), packing->blocks_left--)
        blocked |= must_stay(packing, after);
    if (after->offset < end) {
        uint64_t gap = after->offset - front->offset;

        if (!is_pin(after) || compaction->skipped + gap <= gaps_allowed(packing->cache)) {
            compaction->skipped += gap;
            packing->cache->allocator.marks[MARK_FRONT] = after;
            return true;
        }
        mover = after;
        end = after->offset;
    }
    if (blocked || must_stay(packing, mover))
        return false;
    if (!step_aside(packing, front, end))
        move_pin(packing, mover, front, end);
    return true;
}

/* Everything before the front mark is walls and skipped gaps. No pin lies behind the back mark. */
static void pack(Packing *packing) {
    Cache *cache = packing->cache;
    Block **marks = cache->allocator.marks;

    for (; packing->blocks_left > 0 && packing->bytes_left > 0; packing->blocks_left--) {
        Block *front = marks[MARK_FRONT], *back = marks[MARK_BACK];

        if (cache->compaction.source) {
            go_on_moving(packing);
        } else if (!front || !back || front->offset >= back->offset || cache->pins_give_way) {
            cache->pins_scattered |= cache->pins_give_way;
            cache->compaction.under_way = false;
            cache->needs.another_turn |= cache->pins_scattered;
            return;
        } else if (!is_pin(back)) {
            marks[MARK_BACK] = TAILQ_PREV(back, BlockList, by_address);
        } else if (is_wall(front)) {
            marks[MARK_FRONT] = TAILQ_NEXT(front, by_address);
        } else if (!fill_gap(packing, front, back)) {
            return;
        }
    }
    cache->needs.another_turn = true;
}

static bool pins_are_arriving(const Cache *cache) {
    const Model *model;

    TAILQ_FOREACH (model, &cache->busy, in_busy)
        if (background_is_pending(&model->background[BACKGROUND_PINS]))
            return true;
    return false;
}

void compaction_work(Cache *cache, bool crowded) {
    Allocator *allocator = &cache->allocator;
    Compaction *compaction = &cache->compaction;
    bool shrinking = cache_excess(cache);
    /* Slices that are about to lose their pins are not worth moving. */
    bool pins_known = !cache->pins_changed && TAILQ_EMPTY(&cache->removed);

    if (!compaction->under_way && cache->pins_scattered && pins_known && !cache->pins_give_way &&
        (shrinking || crowded || !pins_are_arriving(cache))) {
        *compaction = (Compaction){.under_way = true};
        cache->pins_scattered = false;
        allocator->marks[MARK_FRONT] = TAILQ_FIRST(&allocator->blocks);
        allocator->marks[MARK_BACK] = cache->pinned_blocks ? TAILQ_LAST(&allocator->blocks, BlockList) : NULL;
    }
    if (compaction->under_way) {
        Hold respected = shrinking ? HOLD_NONE : crowded ? HOLD_LEASE : HOLD_RESERVATION;

        pack(&(Packing){cache, respected, BLOCKS_PER_TURN, BYTES_PER_TURN});
    }
}
