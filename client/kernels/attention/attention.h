/* Attention with the bits of ggml's FLASH_ATTN_EXT, on any number of threads. As in kernels.h, the caller
 * owns all memory and threads.
 *
 * Every step is a float operation, so a head's whole order is its chain. That depends on how ggml walks
 * through the positions, on the width of its vectors, and on what its compiler has fused; trial.h finds
 * it. The speed comes from sharing each key and value among heads, and from filling vectors with positions
 * or queries.
 *
 * The bits can differ in one case. ggml's tiles may pass an infinity or a NaN in the cache to a token from
 * which the mask hides that whole tile, depending on which tokens share a thread. These never do. */
#pragma once

#include "client/kernels/kernels.h"

enum { CACHE_F16 = 1, CACHE_Q8_0 = 8 };

#define FLOAT16_MASKED 0xFC00
/* The sizes of heads are multiples of this, which is one step of the widest dot product. */
#define HEAD_STEP 64

/* Rows that are contiguous, and the bytes from one to the next. A stride of 0 repeats a row. */
typedef struct {
    const char *data;
    size_t row, head, sequence;
} View;

typedef struct {
    uint32_t key_size, value_size;
    int key_type, value_type;
    uint32_t group; /* So many heads share their keys and values. */
    uint32_t n_heads, n_tokens, n_sequences;
    uint32_t n_positions, n_cells; /* A token attends to positions, and the cache has cells. */
    uint32_t user_threads;         /* ggml would run on so many. */
    float scale, soft_cap;         /* The second is 0 if there is none. */

    View queries, keys, values;
    View mask;          /* It has a row of float16 for each token, which all heads share. */
    View cells;         /* It has the int32 cell of each position. Without data, they are the same. */
    const float *sinks; /* one for each head, or NULL */
    float *outputs;     /* by sequence, token and head */

    /* This is ggml's, and only keys in Q8_0 need it. */
    void (*quantise_query)(const float *from, void *to, int64_t n);
} Attention;

typedef enum {
    WALK_NONE,
    WALK_ROWS,  /* One position at a time, with a running maximum. A quantised cache always takes it. */
    WALK_SPLIT, /* The same for one token, in a split of the positions for each of the user's threads. */
    WALK_TILES, /* For many tokens, TILE_POSITIONS at a time, with a polynomial for the exponential. */
} Walk;

typedef struct {
    Isa isa; /* It must be the one that ggml uses, since a vector's width decides the order of the sums. */
    Walk walk;
    bool rounds_to_float16; /* ggml 0.27 rounds the query and the sums of values, and 1.0 does not. */
    /* A merge adds two products, and the compiler has fused either the earlier splits' or the new one's. */
    bool fuses_earlier_values, fuses_earlier_sum;
    bool fuses_sink; /* The sum shrinks and takes the sink in one step. */
} AttentionChain;

static inline const char *view_row(View view, size_t row, size_t head, size_t sequence) {
    return view.data + row * view.row + head * view.head + sequence * view.sequence;
}

/* A chunk of rows has so many heads at most, and a chunk of tiles so many queries. More would share each key
 * further, but their queries and sums must stay in the cache. */
#define MOST_CHUNK_HEADS 32
#define MOST_CHUNK_QUERIES 128
#define TILE_POSITIONS 64 /* as in ggml */
/* With this between them, the rows of a tile do not all compete for a few sets of the cache. */
#define TILE_PADDING 16

/* What is known of a head's softmax after some positions. */
typedef struct {
    float max, sum;
} Softmax;

/* A node's division into chunks, which threads take in any order. */
typedef struct {
    Attention problem;
    AttentionChain chain;
    uint32_t chunk_size; /* in heads, or for tiles in the queries of one group */
    uint32_t n_parts;    /* So many chunks cover a token's heads, or a group's queries. */
    uint32_t n_splits, n_chunks;
    size_t scratch_floats; /* for each thread */

    /* The splits leave these for the merge, by head and split. */
    float *split_values;
    Softmax *split_softmaxes;
} AttentionWork;

typedef struct {
    uint32_t block_queries; /* A chunk of tiles has a multiple of this. */
    void (*attend)(const AttentionWork *work, uint32_t chunk, float *scratch);
    void (*merge)(const AttentionWork *work, uint32_t head);
    void (*exp)(const float *from, float *to, size_t n); /* It is here for its test. */
} AttentionLoops;

extern const AttentionLoops attention_avx2, attention_avx512;

/* Whether the kernels have loops for these sizes and types. */
bool attention_is_supported(const Attention *problem);

/* Divides the work so that it keeps `n_threads` busy. They may be more or fewer without changing a bit. */
AttentionWork attention_divide(const Attention *problem, AttentionChain chain, uint32_t n_threads);
/* The memory that the work needs. It must start at a cache line, and is given to attention_place(). */
size_t attention_memory_size(const AttentionWork *work, uint32_t n_threads);
/* Returns the start of the threads' scratch memory. */
float *attention_place(AttentionWork *work, void *memory);

/* Each thread needs `scratch_floats` of its own. */
void attention_do_chunk(const AttentionWork *work, uint32_t chunk, float *scratch);
/* When they are all done, so many heads must still be merged. */
uint32_t attention_count_merges(const AttentionWork *work);
void attention_merge(const AttentionWork *work, uint32_t head);

/* Does all of it on this thread, in the chunks of `n_threads`. False if out of memory. */
bool attention_compute(const Attention *problem, AttentionChain chain, uint32_t n_threads);
