#include "cache/allocator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

/* These and the shortlist bound a search, so that a miss costs the same in an arena of any size. Comparing
 * more runs would find cheaper slices, at a cost to every miss. */
#define HOLES_COMPARED 32
#define NEW_RUNS_COMPARED 32
#define BLOCKS_PER_SEARCH 8192

/* The part of the last block that sticks out of a run is lost too, but it leaves a hole that may be used.
 * So the weight lies between 0 and 1. It matters only if slices differ in size, and little then: with real
 * traces on slices of 9 and 13 units, 0 read 0.9% more than this, and 1 read 0.5% less. */
#define OVERHANG_WEIGHT 0.3F

static unsigned bin_of(uint64_t size) {
    unsigned power = 63 - (unsigned)__builtin_clzll(size | 4);

    return power * 4 + (unsigned)(size >> (power - 2) & 3);
}

static void file_block(Allocator *allocator, Block *block) {
    LIST_INSERT_HEAD(&allocator->bins[block->state][bin_of(block->size)], block, in_bin);
}

static void set_state(Allocator *allocator, Block *block, BlockState state) {
    allocator->bytes[block->state] -= block->size;
    allocator->bytes[state] += block->size;
    block->state = state;
}

/* It returns n_shortlisted if the block is not on the list. */
static size_t shortlist_find(const Allocator *allocator, const Block *block) {
    size_t at = 0;

    while (at < allocator->n_shortlisted && allocator->shortlist[at] != block)
        at++;
    return at;
}

/* Frees a block that is in no bin. Marks on it move to the block before. */
static void forget(Allocator *allocator, Block *block) {
    size_t listed = shortlist_find(allocator, block);

    if (listed < allocator->n_shortlisted)
        allocator->shortlist[listed] = allocator->shortlist[--allocator->n_shortlisted];
    for (Mark mark = 0; mark < N_MARKS; mark++)
        if (allocator->marks[mark] == block)
            allocator->marks[mark] = TAILQ_PREV(block, BlockList, by_address);
    TAILQ_REMOVE(&allocator->blocks, block, by_address);
    allocator->n_blocks--;
    free(block);
}

/* `second` follows `first`, and neither is in a bin. */
static void merge(Allocator *allocator, Block *first, Block *second) {
    first->size += second->size;
    forget(allocator, second);
}

/* Makes `rest` the part of `block` from `at` on. Neither is in a bin. */
static void split(Allocator *allocator, Block *block, uint64_t at, Block *rest) {
    *rest = (Block){.offset = at, .size = block->offset + block->size - at, .state = block->state};
    block->size -= rest->size;
    TAILQ_INSERT_AFTER(&allocator->blocks, block, rest, by_address);
    allocator->n_blocks++;
}

bool allocator_init(Allocator *allocator, uint64_t span) {
    Block *all = malloc(sizeof(*all));

    *allocator = (Allocator){.span = span, .n_blocks = 1, .bytes[BLOCK_ABSENT] = span};
    TAILQ_INIT(&allocator->blocks);
    if (!all)
        return false;
    *all = (Block){.size = span, .state = BLOCK_ABSENT};
    TAILQ_INSERT_TAIL(&allocator->blocks, all, by_address);
    file_block(allocator, all);
    return true;
}

void allocator_deinit(Allocator *allocator) {
    for (Block *block = TAILQ_FIRST(&allocator->blocks), *next; block; block = next) {
        next = TAILQ_NEXT(block, by_address);
        free(block);
    }
}

static Block *first_from_bin(const Allocator *allocator, BlockState state, unsigned bin) {
    while (bin < ALLOCATOR_BINS && LIST_EMPTY(&allocator->bins[state][bin]))
        bin++;
    return bin < ALLOCATOR_BINS ? LIST_FIRST(&allocator->bins[state][bin]) : NULL;
}

Block *allocator_first(const Allocator *allocator, BlockState state, uint64_t least) {
    return first_from_bin(allocator, state, bin_of(least));
}

Block *allocator_next(const Allocator *allocator, const Block *block) {
    Block *next = LIST_NEXT(block, in_bin);

    return next ? next : first_from_bin(allocator, block->state, bin_of(block->size) + 1);
}

Block *allocator_begin_change(Allocator *allocator, Block *block, uint64_t start, uint64_t end) {
    Block *middle = malloc(sizeof(*middle)), *after = malloc(sizeof(*after));

    if (!middle || !after) {
        free(middle);
        free(after);
        return NULL;
    }
    LIST_REMOVE(block, in_bin);
    if (end < block->offset + block->size) {
        split(allocator, block, end, after);
        file_block(allocator, after);
    } else {
        free(after);
    }
    if (start > block->offset) {
        split(allocator, block, start, middle);
        file_block(allocator, block);
        block = middle;
    } else {
        free(middle);
    }
    set_state(allocator, block, BLOCK_CHANGING);
    return block;
}

static Block *best_hole(const Allocator *allocator, uint64_t size) {
    Block *best = NULL, *hole;

    for (unsigned bin = bin_of(size); !best && bin < ALLOCATOR_BINS; bin++) {
        unsigned compared = 0;

        LIST_FOREACH (hole, &allocator->bins[BLOCK_HOLE][bin], in_bin) {
            if (hole->size >= size && (!best || hole->size < best->size))
                best = hole;
            if (++compared == HOLES_COMPARED)
                break;
        }
    }
    return best;
}

Block *allocator_take(Allocator *allocator, uint64_t size, void *owner) {
    Block *block = best_hole(allocator, size);

    return block ? allocator_take_from(allocator, block, size, owner) : NULL;
}

Block *allocator_take_from(Allocator *allocator, Block *block, uint64_t size, void *owner) {
    LIST_REMOVE(block, in_bin);

    /* With no memory to describe the rest of the hole, the owner gets all of it. */
    Block *rest = block->size > size ? malloc(sizeof(*rest)) : NULL;
    if (rest) {
        split(allocator, block, block->offset + size, rest);
        file_block(allocator, rest);
    }
    block->owner = owner;
    set_state(allocator, block, BLOCK_TAKEN);
    return block;
}

void allocator_extend(Allocator *allocator, Block *block, uint64_t size) {
    Block *hole = TAILQ_NEXT(block, by_address);

    merge(allocator, block, allocator_take_from(allocator, hole, size - block->size, block->owner));
}

Block *allocator_settle(Allocator *allocator, Block *block, BlockState state) {
    Block *before = TAILQ_PREV(block, BlockList, by_address), *after = TAILQ_NEXT(block, by_address);

    block->owner = NULL;
    set_state(allocator, block, state);
    if (after && after->state == state) {
        LIST_REMOVE(after, in_bin);
        merge(allocator, block, after);
    }
    if (before && before->state == state) {
        LIST_REMOVE(before, in_bin);
        merge(allocator, before, block);
        block = before;
    }
    file_block(allocator, block);
    return block;
}

/* The shortlist while it is being made, cheapest first. */
typedef struct {
    Allocator *allocator;
    uint64_t size;
    BlockPrice price;
    void *context;
    float costs[ALLOCATOR_SHORTLIST];
    uint64_t n_visited;
} RunSearch;

/* INFINITY if the run is impossible, or as soon as it reaches `to_beat`. */
static float run_cost(RunSearch *search, const Block *block, float to_beat) {
    float cost = 0;

    for (uint64_t missing = search->size; missing; block = TAILQ_NEXT(block, by_address)) {
        if (!block || block->state == BLOCK_ABSENT || block->state == BLOCK_CHANGING)
            return INFINITY;

        uint64_t overlap = MIN(block->size, missing), overhang = MIN(block->size - overlap, search->size);
        float per_byte = block->owner ? search->price(block->owner, search->context) : 0;
        search->n_visited++;
        cost += per_byte * ((float)overlap + OVERHANG_WEIGHT * (float)overhang);
        if (per_byte < 0 || cost >= to_beat)
            return INFINITY;
        missing -= overlap;
    }
    return cost;
}

static void consider(RunSearch *search, Block *start) {
    Allocator *allocator = search->allocator;
    size_t at = allocator->n_shortlisted;
    bool full = at == ALLOCATOR_SHORTLIST;
    float cost = run_cost(search, start, full ? search->costs[at - 1] : INFINITY);

    if (cost == INFINITY || shortlist_find(allocator, start) < at)
        return;
    allocator->n_shortlisted += !full;
    for (at -= full; at && search->costs[at - 1] > cost; at--) {
        search->costs[at] = search->costs[at - 1];
        allocator->shortlist[at] = allocator->shortlist[at - 1];
    }
    search->costs[at] = cost;
    allocator->shortlist[at] = start;
}

/* A client's arithmetic has emptied the processor's caches, and these loads can overlap. */
static void prefetch_owners(const Block *block) {
    for (int n = 0; block && n < NEW_RUNS_COMPARED; n++, block = TAILQ_NEXT(block, by_address))
        __builtin_prefetch(block->owner);
}

Block *allocator_find_run(Allocator *allocator, uint64_t size, BlockPrice price, void *context,
                          uint64_t *searched) {
    RunSearch search = {allocator, size, price, context};
    size_t n_earlier = allocator->n_shortlisted;
    Block *start = allocator->marks[MARK_SEARCH];
    uint64_t n_new = 0;

    prefetch_owners(start);
    /* The list is rebuilt in place, since the new one never grows past the entry that is being read. */
    allocator->n_shortlisted = 0;
    for (size_t i = 0; i < n_earlier && search.n_visited < BLOCKS_PER_SEARCH; i++)
        consider(&search, allocator->shortlist[i]);
    for (search.n_visited = 0; n_new < allocator->n_blocks && search.n_visited < BLOCKS_PER_SEARCH &&
                               (!allocator->n_shortlisted || n_new < NEW_RUNS_COMPARED);
         n_new++) {
        if (!start)
            start = TAILQ_FIRST(&allocator->blocks);
        consider(&search, start);
        search.n_visited++;
        start = TAILQ_NEXT(start, by_address);
    }
    allocator->marks[MARK_SEARCH] = start;
    *searched += n_new;
    return allocator->n_shortlisted ? allocator->shortlist[0] : NULL;
}

static bool bins_are_sane(const Allocator *allocator, BlockState state) {
    uint64_t bytes = 0;
    const Block *block;

    for (unsigned bin = 0; bin < ALLOCATOR_BINS; bin++)
        LIST_FOREACH (block, &allocator->bins[state][bin], in_bin) {
            if (block->state != state || bin_of(block->size) != bin)
                return false;
            bytes += block->size;
        }
    return bytes == allocator->bytes[state];
}

bool allocator_is_sane(const Allocator *allocator) {
    uint64_t end = 0, bytes[N_BLOCK_STATES] = {0}, n_blocks = 0, n_shortlisted = 0;
    BlockState previous = BLOCK_TAKEN;
    const Block *block;

    TAILQ_FOREACH (block, &allocator->blocks, by_address) {
        if (block->offset != end || !block->size || (block->state == previous && previous <= BLOCK_ABSENT) ||
            !block->owner == (block->state == BLOCK_TAKEN))
            return false;
        previous = block->state;
        bytes[block->state] += block->size;
        end += block->size;
        n_blocks++;
        n_shortlisted += shortlist_find(allocator, block) < allocator->n_shortlisted;
    }
    return end == allocator->span && n_blocks == allocator->n_blocks &&
           n_shortlisted == allocator->n_shortlisted && memcmp(bytes, allocator->bytes, sizeof(bytes)) == 0 &&
           bins_are_sane(allocator, BLOCK_HOLE) && bins_are_sane(allocator, BLOCK_ABSENT);
}
