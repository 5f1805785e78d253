#include "cache/reclaim.h"

#include <stdlib.h>
#include <string.h>

#include "cache/store.h"

/* A segment that is left by itself wastes about a slice. Larger ones choose more coarsely what to lose. */
#define SLICES_PER_SEGMENT 8
#define LARGEST_SEGMENT (256 * MIB)
#define BYTES_SCRUBBED_PER_TURN MIB
#define EFFORT_PER_TURN 16384
/* Pricing a slice, and evicting it, take about as long as passing over this many. */
#define PRICING_EFFORT 2
#define EVICTION_EFFORT 8

/* Each class outweighs a segment full of the one before. */
#define IDLE_PRICE 0.01
#define IN_USE_PRICE 1.0
#define HELD_PRICE 1e3
#define PINNED_PRICE 1e15
/* Prices drift between rounds, and each segment that is begun leaves a fragment. So a begun one goes before
 * others of about its price. Any factor does that is below 1, and well above the ratio of two classes. */
#define PARTIAL_DISCOUNT 0.5

bool cache_next_release(Cache *cache, PageRange *ret) {
    bool is_sweep = LIST_EMPTY(&cache->reclaim.to_release);
    Block *block = LIST_FIRST(is_sweep ? &cache->reclaim.to_sweep : &cache->reclaim.to_release);

    if (!block)
        return false;
    LIST_REMOVE(block, in_bin);
    *ret = (PageRange){block->offset, block->size, is_sweep, block};
    return true;
}

/* Queues the release of the whole pages of `hole` that lie between `start` and `end`: the last `most`
 * bytes, rounded up. Returns their block, or NULL if there are none. What lies before them is still
 * `hole`. */
static Block *release_pages(Cache *cache, Block *hole, uint64_t start, uint64_t end, uint64_t most) {
    uint64_t page = cache->page_size, hole_end = hole->offset + hole->size;
    const Block *before = TAILQ_PREV(hole, BlockList, by_address), *after = TAILQ_NEXT(hole, by_address);
    /* A size that is no multiple of a page leaves part of one. */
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
    cache->reclaim.is_cut_up |= after && (after->state == BLOCK_HOLE || after->state == BLOCK_TAKEN);
    LIST_INSERT_HEAD(&cache->reclaim.to_release, block, in_bin);
    return block;
}

void cache_trim(Cache *cache) {
    cache->reclaim.trims = cache->reclaim.is_trimmed = cache->needs.another_turn = true;
    cache->growth.expects_reads = false;
}

void reclaim_trim_if_unused(Cache *cache) {
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link)
        if (!TAILQ_EMPTY(&model->clients))
            return;
    cache->reclaim.is_unused = true;
    cache_trim(cache);
}

void cache_sweep(Cache *cache) {
    Allocator *allocator = &cache->allocator;

    for (Block *block;
         (block = allocator_first(allocator, BLOCK_ABSENT, 0)) &&
         (block = allocator_begin_change(allocator, block, block->offset, block->offset + block->size));)
        LIST_INSERT_HEAD(&cache->reclaim.to_sweep, block, in_bin);
}

static uint64_t segment_size_for_slices(const Cache *cache) {
    uint64_t size = cache->page_size;

    while (size < MIN(SLICES_PER_SEGMENT * cache->largest_block, LARGEST_SEGMENT))
        size *= 2;
    return size;
}

/* Releases the pages of holes of about `least` bytes or more, until the committed memory is `goal`. It
 * returns false if it ran out of effort. */
static bool release_holes(Cache *cache, uint64_t least, uint64_t goal) {
    Allocator *allocator = &cache->allocator;
    Block *hole = allocator_first(allocator, BLOCK_HOLE, least);

    for (int effort = EFFORT_PER_TURN; hole && cache_committed(cache) > goal;) {
        Block *next = allocator_next(allocator, hole);

        if (release_pages(cache, hole, 0, UINT64_MAX, cache_committed(cache) - goal) &&
            (effort -= EVICTION_EFFORT) < 0)
            return false;
        hole = next;
    }
    return true;
}

static void begin_walk(Cache *cache) {
    cache->allocator.marks[MARK_RECLAIM] = TAILQ_LAST(&cache->allocator.blocks, BlockList);
}

static void begin_round(Cache *cache, bool regroups) {
    const Block *last = TAILQ_LAST(&cache->allocator.blocks, BlockList);
    uint64_t top = last->offset + (last->state == BLOCK_ABSENT ? 0 : last->size);
    Reclaim *reclaim = &cache->reclaim;

    reclaim->phase = RECLAIM_SURVEY;
    reclaim->segment_size = segment_size_for_slices(cache);
    while (reclaim->segment_size * MOST_SEGMENTS < top)
        reclaim->segment_size *= 2;
    reclaim->surveyed_from = top;
    reclaim->n_segments = align_up(top, reclaim->segment_size) / reclaim->segment_size;
    reclaim->has_released = false;
    reclaim->regroups = regroups;
    memset(reclaim->segments, 0, reclaim->n_segments * sizeof(Segment));
    begin_walk(cache);
}

static double price_of(const Cache *cache, Slice *slice) {
    if (slice->n_pins)
        return PINNED_PRICE;
    if (slice->n_in_flight || slice->n_leases || slice->n_reservations)
        return HELD_PRICE;
    /* Even a worthless slice costs more than a hole. */
    return slice_is_idle(slice) ? IDLE_PRICE * (0.001 + slice_worth(cache, slice))
                                : IN_USE_PRICE + slice_worth(cache, slice);
}

/* Blocks merge between turns, so only the part below what has been surveyed counts. */
static void survey(Cache *cache, const Block *block) {
    Reclaim *reclaim = &cache->reclaim;
    uint64_t end = MIN(block->offset + block->size, reclaim->surveyed_from);
    double price = block->owner ? price_of(cache, block->owner) : 0;

    reclaim->surveyed_from = MIN(reclaim->surveyed_from, block->offset);
    if (block->state == BLOCK_ABSENT || block->state == BLOCK_CHANGING)
        return;
    for (uint64_t at = block->offset, next; at < end; at = next) {
        Segment *segment = &reclaim->segments[at / reclaim->segment_size];

        next = MIN(align_down(at, reclaim->segment_size) + reclaim->segment_size, end);
        segment->present += next - at;
        segment->cost += price * (double)(next - at);
        segment->is_being_read |= block->owner && ((const Slice *)block->owner)->n_in_flight;
    }
}

static bool has_pins(const Segment *segment) {
    return segment->cost >= PINNED_PRICE;
}

typedef struct {
    double price;
    Segment *segment;
} PricedSegment;

/* Among equals the highest goes first, so that the memory stays together. */
static int compare_prices(const void *left, const void *right) {
    const PricedSegment *a = left, *b = right;

    if (a->price != b->price)
        return a->price < b->price ? -1 : 1;
    return (a->segment < b->segment) - (a->segment > b->segment);
}

/* A limit that the user has set leaves room for every pin, so it can wait until they have been packed. */
static bool waits_for_compaction(const Cache *cache) {
    return cache->arena_size == cache->arena_limit &&
           (cache->pins_changed || cache->pins_scattered || cache->compaction.under_way);
}

static void choose(Cache *cache) {
    Reclaim *reclaim = &cache->reclaim;
    uint64_t left = cache_excess(cache);
    PricedSegment priced[MOST_SEGMENTS];
    size_t n = 0;

    for (Segment *segment = reclaim->segments; segment < reclaim->segments + reclaim->n_segments; segment++) {
        bool is_partial =
            segment->present < reclaim->segment_size && (!has_pins(segment) || cache->pins_give_way);

        if (reclaim->regroups && is_partial) {
            segment->to_give = segment->present;
            left -= MIN(left, segment->present);
        } else if (segment->present && !(has_pins(segment) && waits_for_compaction(cache))) {
            priced[n++] = (PricedSegment){
                segment->cost / (double)segment->present * (is_partial ? PARTIAL_DISCOUNT : 1), segment};
        }
    }
    qsort(priced, n, sizeof(*priced), compare_prices);
    for (size_t i = 0; i < n && left; i++) {
        priced[i].segment->to_give = MIN(left, priced[i].segment->present);
        left -= priced[i].segment->to_give;
    }
}

/* The last segment that overlaps [start, end) and has memory to give, or NULL. */
static Segment *last_chosen(Reclaim *reclaim, uint64_t start, uint64_t end) {
    uint64_t size = reclaim->segment_size;

    for (uint64_t i = MIN((end + size - 1) / size, reclaim->n_segments); start < end && i > start / size; i--)
        if (reclaim->segments[i - 1].to_give)
            return &reclaim->segments[i - 1];
    return NULL;
}

/* Releases the chosen pages of a hole. What is left of its start merges with the next slice to be evicted. */
static void release_chosen(Cache *cache, Block *hole) {
    Reclaim *reclaim = &cache->reclaim;
    uint64_t start = hole->offset + hole->size;

    for (Segment *segment;
         hole->state == BLOCK_HOLE && (segment = last_chosen(reclaim, hole->offset, start));) {
        start = (uint64_t)(segment - reclaim->segments) * reclaim->segment_size;

        const Block *gone =
            release_pages(cache, hole, start, start + reclaim->segment_size, segment->to_give);
        segment->to_give -= gone ? MIN(segment->to_give, gone->size) : 0;
        reclaim->has_released |= gone != NULL;
    }
}

/* A read in flight may keep the pages around it. A held slice that left them in vain would be read into the
 * same hole, and keep them in its turn. */
static bool must_leave(Cache *cache, const Slice *slice) {
    const Block *block = slice->block;
    const Segment *segment = last_chosen(&cache->reclaim, block->offset, block->offset + block->size);

    return segment && !(segment->is_being_read && (slice->n_leases || slice->n_reservations));
}

/* Returns the block, or the hole that it has become part of. */
static Block *clear_out(Cache *cache, Block *block, int *effort) {
    Slice *slice = block->owner;

    if (slice && !slice->n_in_flight && must_leave(cache, slice)) {
        block = store_evict(cache, slice);
        *effort -= EVICTION_EFFORT;
    }
    if (block->state == BLOCK_HOLE)
        release_chosen(cache, block);
    return block;
}

/* It returns false if it ran out of effort. */
static bool walk(Cache *cache, int *effort) {
    Block *block = cache->allocator.marks[MARK_RECLAIM];

    for (; block && *effort > 0; block = TAILQ_PREV(block, BlockList, by_address), --*effort)
        if (cache->reclaim.phase == RECLAIM_RELEASE) {
            block = clear_out(cache, block, effort);
        } else {
            survey(cache, block);
            *effort -= PRICING_EFFORT;
        }
    cache->allocator.marks[MARK_RECLAIM] = block;
    return !block;
}

static void go_on(Cache *cache) {
    Reclaim *reclaim = &cache->reclaim;
    int effort = EFFORT_PER_TURN;

    if (reclaim->phase == RECLAIM_SURVEY && walk(cache, &effort)) {
        choose(cache);
        reclaim->phase = RECLAIM_RELEASE;
        begin_walk(cache);
    }
    if (reclaim->phase == RECLAIM_RELEASE && walk(cache, &effort)) {
        reclaim->phase = RECLAIM_IDLE;
        cache->reclaim.is_cut_up &= !reclaim->regroups;
    }
    /* A round that could release nothing is tried again when a read has ended or a pin has moved. */
    cache->needs.another_turn |= reclaim->phase || (reclaim->has_released && cache_excess(cache));
}

void reclaim_note_misfit(Cache *cache) {
    cache->reclaim.must_regroup |= cache->reclaim.is_cut_up;
    cache->needs.another_turn |= cache->reclaim.must_regroup;
}

/* Earlier releases may have left fragments that suit the slices of a new model badly. */
static bool begins_regrouping(Cache *cache) {
    Reclaim *reclaim = &cache->reclaim;
    uint64_t size = segment_size_for_slices(cache);
    bool regroups = reclaim->must_regroup || (cache->reclaim.is_cut_up && size > reclaim->grouped_for);

    reclaim->grouped_for = size;
    reclaim->must_regroup = false;
    return regroups;
}

static void shrink(Cache *cache) {
    if (cache->reclaim.trims) {
        cache->reclaim.trims =
            !release_holes(cache, cache->page_size, align_up(cache->arena_least, cache->page_size));
        cache->needs.another_turn |= cache->reclaim.trims;
    }
    if (!cache->reclaim.phase) {
        bool regroups = begins_regrouping(cache);

        if (cache_excess(cache))
            release_holes(cache, segment_size_for_slices(cache), cache->arena_size);
        if (!cache_excess(cache) && !regroups)
            return;
        begin_round(cache, regroups);
    }
    go_on(cache);
}

void cache_scrub(Cache *cache) {
    cache->reclaim.scrubs = true;
    cache->reclaim.scrubbed_to = 0;
    cache->allocator.marks[MARK_SCRUB] = NULL;
    cache->needs.another_turn = true;
}

bool cache_is_scrubbing(const Cache *cache) {
    return cache->reclaim.scrubs;
}

static Block *block_at_cursor(Cache *cache) {
    Block **mark = &cache->allocator.marks[MARK_SCRUB];
    Block *block = *mark ? *mark : TAILQ_FIRST(&cache->allocator.blocks);

    while (block->offset > cache->reclaim.scrubbed_to)
        block = TAILQ_PREV(block, BlockList, by_address);
    while (block->offset + block->size <= cache->reclaim.scrubbed_to)
        block = TAILQ_NEXT(block, by_address);
    return *mark = block;
}

/* Takes one step in the block at the cursor. Returns its cost in bytes, or 0 if the cursor must wait. */
static uint64_t scrub_step(Cache *cache) {
    Block *block = block_at_cursor(cache);
    Slice *slice = block->owner;
    uint64_t start = cache->reclaim.scrubbed_to, end = block->offset + block->size;

    if (block->state == BLOCK_CHANGING || (slice && slice->n_in_flight))
        return 0;
    if (slice && slice->state != SLICE_RESIDENT) {
        store_evict(cache, slice);
        return READ_UNIT;
    }
    /* Whole pages go back to the system, which is quicker than clearing them. */
    if (block->state == BLOCK_HOLE && release_pages(cache, block, start, end, UINT64_MAX))
        return READ_UNIT;

    if (slice)
        start = block->offset + slice_data_size(slice);
    else if (block->state == BLOCK_HOLE)
        end = MIN(end, start + BYTES_SCRUBBED_PER_TURN);
    else
        start = end;
    memset(cache->arena + start, 0, end - start);
    cache->reclaim.scrubbed_to = end;
    return MAX(end - start, READ_UNIT);
}

static void scrub_work(Cache *cache) {
    Reclaim *reclaim = &cache->reclaim;
    bool slices_are_leaving = !TAILQ_EMPTY(&cache->removed) || !LIST_EMPTY(&cache->stale_files);
    uint64_t spent = 0, cost = 1;

    if (!reclaim->scrubs || (slices_are_leaving && !reclaim->scrubbed_to))
        return;
    while (cost && spent < BYTES_SCRUBBED_PER_TURN && reclaim->scrubbed_to < cache->allocator.span)
        spent += cost = scrub_step(cache);
    reclaim->scrubs = reclaim->scrubbed_to < cache->allocator.span;
    cache->needs.another_turn |= cost;
}

void reclaim_work(Cache *cache) {
    shrink(cache);
    scrub_work(cache);
}
