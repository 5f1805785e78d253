#include "cache/allocator.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"

/* These are bounded, so that a miss costs the same in an arena of any size. */
#define HOLES_COMPARED 32
#define NEW_RUNS_COMPARED 32
#define BLOCKS_PER_SEARCH 8192

/* The part of the last block that sticks out of a run is lost too, but it leaves a hole that may be used. */
#define OVERHANG_WEIGHT 0.3F

static unsigned bin_of(uint64_t size) {
    unsigned power = 63 - (unsigned)__builtin_clzll(size | 4);

    return power * 4 + (unsigned)(size >> (power - 2) & 3);
}

static void file_hole(Allocator *allocator, Block *hole) {
    LIST_INSERT_HEAD(&allocator->bins[bin_of(hole->size)], hole, in_bin);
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

void allocator_init(Allocator *allocator, uint64_t limit) {
    *allocator = (Allocator){.limit = limit};
    TAILQ_INIT(&allocator->blocks);
}

void allocator_deinit(Allocator *allocator) {
    for (Block *block = TAILQ_FIRST(&allocator->blocks), *next; block; block = next) {
        next = TAILQ_NEXT(block, by_address);
        free(block);
    }
    allocator_init(allocator, 0);
}

bool allocator_grow(Allocator *allocator, uint64_t capacity) {
    Block *block = malloc(sizeof(*block));

    if (!block)
        return false;
    *block = (Block){.offset = allocator->capacity, .size = capacity - allocator->capacity};
    TAILQ_INSERT_TAIL(&allocator->blocks, block, by_address);
    allocator->n_blocks++;
    allocator->capacity = capacity;
    allocator_give_back(allocator, block);
    return true;
}

void allocator_shrink(Allocator *allocator, uint64_t capacity) {
    Block *hole = TAILQ_LAST(&allocator->blocks, BlockList);

    LIST_REMOVE(hole, in_bin);
    allocator->free_bytes -= allocator->capacity - capacity;
    allocator->capacity = capacity;
    hole->size = capacity - hole->offset;
    if (hole->size)
        file_hole(allocator, hole);
    else
        forget(allocator, hole);
}

static Block *best_hole(const Allocator *allocator, uint64_t size) {
    Block *best = NULL, *hole;

    for (unsigned bin = bin_of(size); !best && bin < ALLOCATOR_BINS; bin++) {
        unsigned compared = 0;

        LIST_FOREACH (hole, &allocator->bins[bin], in_bin) {
            if (hole->size >= size && hole->offset + size <= allocator->limit &&
                (!best || hole->size < best->size))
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
    block->owner = owner;

    /* With no memory to describe the rest of the hole, the owner gets all of it. */
    Block *rest = block->size > size ? malloc(sizeof(*rest)) : NULL;
    if (rest) {
        *rest = (Block){.offset = block->offset + size, .size = block->size - size};
        block->size = size;
        TAILQ_INSERT_AFTER(&allocator->blocks, block, rest, by_address);
        allocator->n_blocks++;
        file_hole(allocator, rest);
    }
    allocator->free_bytes -= block->size;
    return block;
}

void allocator_extend(Allocator *allocator, Block *block, uint64_t size) {
    Block *hole = TAILQ_NEXT(block, by_address);

    merge(allocator, block, allocator_take_from(allocator, hole, size - block->size, block->owner));
}

Block *allocator_give_back(Allocator *allocator, Block *block) {
    Block *before = TAILQ_PREV(block, BlockList, by_address), *after = TAILQ_NEXT(block, by_address);

    block->owner = NULL;
    allocator->free_bytes += block->size;
    if (after && !after->owner) {
        LIST_REMOVE(after, in_bin);
        merge(allocator, block, after);
    }
    if (before && !before->owner) {
        LIST_REMOVE(before, in_bin);
        merge(allocator, before, block);
        block = before;
    }
    file_hole(allocator, block);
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
} Search;

/* INFINITY if the run is impossible, or as soon as it reaches `ceiling`. */
static float run_cost(Search *search, const Block *block, float ceiling) {
    float cost = 0;

    if (block->offset + search->size > search->allocator->limit)
        return INFINITY;
    for (uint64_t missing = search->size; missing; block = TAILQ_NEXT(block, by_address)) {
        if (!block)
            return INFINITY;

        uint64_t overlap = MIN(block->size, missing), overhang = MIN(block->size - overlap, search->size);
        float per_byte = block->owner ? search->price(block->owner, search->context) : 0;
        search->n_visited++;
        cost += per_byte * ((float)overlap + OVERHANG_WEIGHT * (float)overhang);
        if (per_byte < 0 || cost >= ceiling)
            return INFINITY;
        missing -= overlap;
    }
    return cost;
}

static void consider(Search *search, Block *start) {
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
    Search search = {allocator, size, price, context};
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
        if (!start || start->offset + size > allocator->limit)
            start = TAILQ_FIRST(&allocator->blocks);
        consider(&search, start);
        search.n_visited++;
        start = TAILQ_NEXT(start, by_address);
    }
    allocator->marks[MARK_SEARCH] = start;
    *searched += n_new;
    return allocator->n_shortlisted ? allocator->shortlist[0] : NULL;
}

bool allocator_is_sane(const Allocator *allocator) {
    uint64_t end = 0, free_bytes = 0, binned_bytes = 0, n_blocks = 0, n_shortlisted = 0;
    bool after_hole = false;
    const Block *block;

    TAILQ_FOREACH (block, &allocator->blocks, by_address) {
        if (block->offset != end || !block->size || (after_hole && !block->owner))
            return false;
        after_hole = !block->owner;
        free_bytes += after_hole ? block->size : 0;
        end += block->size;
        n_blocks++;
        n_shortlisted += shortlist_find(allocator, block) < allocator->n_shortlisted;
    }
    for (unsigned bin = 0; bin < ALLOCATOR_BINS; bin++)
        LIST_FOREACH (block, &allocator->bins[bin], in_bin) {
            if (block->owner || bin_of(block->size) != bin)
                return false;
            binned_bytes += block->size;
        }
    return end == allocator->capacity && n_blocks == allocator->n_blocks &&
           n_shortlisted == allocator->n_shortlisted && free_bytes == allocator->free_bytes &&
           binned_bytes == free_bytes;
}
