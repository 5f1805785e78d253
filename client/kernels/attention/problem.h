/* One attention node, and the ways in which builds of ggml compute it. */
#pragma once

#include "client/kernels/plan.h"

enum { CACHE_F16 = 1, CACHE_Q8_0 = 8 };

#define FLOAT16_MASKED 0xFC00
/* The sizes of heads are multiples of this. */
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
    WALK_ROWS,  /* The softmax takes one position at a time. */
    WALK_SPLIT, /* The same, in a chunk of positions for each of the user's threads. Those are then merged. */
    WALK_TILES, /* The softmax takes 64 positions at a time, with an exponential of its own. */
} Walk;

typedef struct {
    Isa isa; /* It must be the one that ggml uses, since a vector's width decides the order of the sums. */
    Walk walk;
    bool rounds_to_float16; /* ggml 0.27 keeps the query and the sums of values in the cache's type. */
    /* A merge adds two products, of which the compiler has fused either the earlier chunks' or the new one's.
     */
    bool fuses_earlier_values, fuses_earlier_sum;
    bool fuses_sink; /* The sum shrinks and takes the sink in one step. */
} AttentionChain;

static inline const char *view_row(View view, size_t row, size_t head, size_t sequence) {
    return view.data + row * view.row + head * view.head + sequence * view.sequence;
}
