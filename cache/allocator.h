/* Divides the arena into blocks of any size, kept in address order. No two holes are adjacent.
 * It knows nothing of what blocks hold: the caller prices them when room must be made. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

#define ALLOCATOR_BINS 256
#define ALLOCATOR_SHORTLIST 16

typedef struct Block Block;
struct Block {
    TAILQ_ENTRY(Block) by_address;
    uint64_t offset, size;
    void *owner; /* NULL for a hole */
    LIST_ENTRY(Block) in_bin;
};

/* Places where an interrupted walk over the blocks goes on. They stay valid as blocks merge. */
typedef enum { MARK_SEARCH, MARK_FRONT, MARK_BACK, N_MARKS } Mark;

typedef struct {
    TAILQ_HEAD(BlockList, Block) blocks;
    LIST_HEAD(, Block) bins[ALLOCATOR_BINS]; /* holes, four bins to each power of two */
    Block *marks[N_MARKS];
    Block *shortlist[ALLOCATOR_SHORTLIST]; /* where the last search's cheapest runs start */
    size_t n_shortlisted;
    uint64_t capacity, free_bytes, n_blocks;
    uint64_t limit; /* no new block may end beyond this */
} Allocator;

/* What losing one byte of the owner's block would cost; negative if it must stay. */
typedef float (*BlockPrice)(void *owner, void *context);

void allocator_init(Allocator *allocator, uint64_t limit);
void allocator_deinit(Allocator *allocator);
/* Appends free space. False when out of memory. */
bool allocator_grow(Allocator *allocator, uint64_t capacity);
/* Everything from `capacity` on must be free. */
void allocator_shrink(Allocator *allocator, uint64_t capacity);

/* From the best-fitting hole; NULL if none fits. */
Block *allocator_take(Allocator *allocator, uint64_t size, void *owner);
/* From the start of `block`, a hole that is large enough. */
Block *allocator_take_from(Allocator *allocator, Block *block, uint64_t size, void *owner);
/* Lengthens `block` to `size`, into the hole that follows it. */
void allocator_extend(Allocator *allocator, Block *block, uint64_t size);
/* Returns the hole that the block is now part of. */
Block *allocator_give_back(Allocator *allocator, Block *block);

/* The first block of a cheap run of at least `size` bytes. It compares a few new runs with the best of
 * earlier searches, so it takes as long in an arena of any size. If it finds none, it adds the blocks that it
 * passed to `searched`: only when that reaches `n_blocks` does every run have a block that must stay. */
Block *allocator_find_run(Allocator *allocator, uint64_t size, BlockPrice price, void *context,
                          uint64_t *searched);

bool allocator_is_sane(const Allocator *allocator);
