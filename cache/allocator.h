/* Divides the arena's addresses into blocks of any size, kept in address order, so that a slice takes only
 * its real size. Adjacent holes are merged, and so are adjacent absent blocks.
 *
 * The cache owns the one allocator. It knows nothing of what blocks hold: the caller prices them when room
 * must be made, and evicts the cheapest run of neighbours that is large enough. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

#define ALLOCATOR_BINS (4 * 64)
#define ALLOCATOR_SHORTLIST 16

typedef enum {
    BLOCK_HOLE,     /* memory that is free */
    BLOCK_ABSENT,   /* addresses with no memory behind them */
    BLOCK_TAKEN,    /* memory that has an owner */
    BLOCK_CHANGING, /* its memory is being committed or released, and nothing else may touch it */
    N_BLOCK_STATES
} BlockState;

typedef struct Block Block;
struct Block {
    TAILQ_ENTRY(Block) by_address;
    uint64_t offset, size;
    void *owner; /* NULL unless it is taken */
    BlockState state;
    LIST_ENTRY(Block) in_bin; /* a changing block is in no bin, so its caller may use this */
};

typedef LIST_HEAD(, Block) Bin;

/* Places where an interrupted walk over the blocks goes on. They stay valid as blocks merge. */
typedef enum { MARK_SEARCH, MARK_FRONT, MARK_BACK, MARK_RECLAIM, MARK_SCRUB, N_MARKS } Mark;

typedef struct {
    TAILQ_HEAD(BlockList, Block) blocks;
    Bin bins[BLOCK_ABSENT + 1][ALLOCATOR_BINS]; /* by state and size, four to each power of two */
    Block *marks[N_MARKS];
    Block *shortlist[ALLOCATOR_SHORTLIST]; /* where the last search's cheapest runs start */
    size_t n_shortlisted;
    uint64_t span, n_blocks;
    uint64_t bytes[N_BLOCK_STATES];
} Allocator;

/* What losing one byte of the owner's block would cost; negative if it must stay. */
typedef float (*BlockPrice)(void *owner, void *context);

/* It starts with no memory. False when out of memory. */
bool allocator_init(Allocator *allocator, uint64_t span);
void allocator_deinit(Allocator *allocator);

/* The first hole or absent block of about `least` bytes or more, and the next. Smaller ones come first. */
Block *allocator_first(const Allocator *allocator, BlockState state, uint64_t least);
Block *allocator_next(const Allocator *allocator, const Block *block);

/* Makes a changing block of this part of a hole or an absent block. NULL when out of memory. */
Block *allocator_begin_change(Allocator *allocator, Block *block, uint64_t start, uint64_t end);
/* Makes a taken or changing block a hole or absent. Returns the block that it is now part of. */
Block *allocator_settle(Allocator *allocator, Block *block, BlockState state);

/* From the best-fitting hole; NULL if none fits. */
Block *allocator_take(Allocator *allocator, uint64_t size, void *owner);
/* From the start of `block`, a hole that is large enough. */
Block *allocator_take_from(Allocator *allocator, Block *block, uint64_t size, void *owner);
/* Lengthens `block` to `size`, into the hole that follows it. */
void allocator_extend(Allocator *allocator, Block *block, uint64_t size);

/* The first block of a cheap run of at least `size` bytes. It compares a few new runs with the best of
 * earlier searches, so it takes as long in an arena of any size. If it finds none, it adds the blocks that it
 * passed to `searched`: only when that reaches `n_blocks` does every run have a block that must stay. */
Block *allocator_find_run(Allocator *allocator, uint64_t size, BlockPrice price, void *context,
                          uint64_t *searched);

bool allocator_is_sane(const Allocator *allocator);
