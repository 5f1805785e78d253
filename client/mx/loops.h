/* What the inner loops do. loops/ compiles them once for each instruction set.
 *
 * Tokens lie along the vector lanes, and weights are broadcast. So one decoded form serves every weight
 * layout, and what gate and up produce is already the form that down consumes. A panel is such a set of
 * tokens, stored [index][width]. A few tokens would waste the lanes: each is then a panel of width 1, for dot
 * products. */
#pragma once

#include "client/mx/fp8.h"

/* A block of weights has this many k, which share a row-major scale, and a multiple of 32 of n up to the
 * second figure. Decoded, it must leave room in the L2 cache for its results. */
#define BLOCK_DEPTH 128
#define WIDEST_BLOCK 256
/* Dot products take more outputs at a time, to read Neuron's rows of quads in runs of a page. */
#define WIDEST_DOT 1024
#define PANEL_VECTORS 3 /* Their sums for a step's outputs fill three quarters of the registers. */
#define AHEAD_TURNS 4   /* A step of multiply() spreads its prefetches over so many, to avoid a burst. */

/* Some tokens of an input. */
typedef struct {
    const uint8_t *rows;
    size_t row_bytes, hidden;
    const uint32_t *tokens; /* by place in the batch; NULL for consecutive ones */
    bool is_float;          /* Its rows are float32, and not packed. */
} Input;

typedef struct {
    void *rows;
    expertd_mx_type type;
    const void *addend; /* may be NULL */
    expertd_mx_type addend_type;
    size_t hidden;
    const uint32_t *places; /* of each token's row; NULL for consecutive ones */
    const float *factors;   /* by token, applied before the first rounding; may be NULL */
} Output;

typedef struct {
    size_t first, n_tokens; /* places in the batch */
    size_t width;           /* 1, or a multiple of the lanes; the rest is padding */
} TokenPanel;

/* The tokens of a batch whose panels have a width of 1. */
typedef struct {
    size_t n_tokens;
    const float *inputs; /* [n_tokens][the matrix's inputs] */
    float *results;
    size_t stride; /* from one token's results to the next's */
} Dots;

/* Memory that will be needed next, and is prefetched a little at a time. */
typedef struct {
    const char *row;
    size_t at, row_bytes, stride, n_rows;
    size_t lines_per_turn;
} PrefetchCursor;

typedef struct {
    size_t lanes, step_outputs; /* multiply() takes a step for each `step_outputs` of n */

    /* Elements `k` to `k + count` of the panel's tokens, to values[k...]. */
    void (*load)(const Input *input, TokenPanel panel, size_t k, size_t count, float *values);
    void (*decode)(const Matrix *matrix, size_t k, size_t n, size_t count, float *block);
    /* results[count][width] = or += block x inputs[BLOCK_DEPTH][width] */
    void (*multiply)(const float *block, size_t count, const float *inputs, size_t width, float *results,
                     bool add, PrefetchCursor ahead[2]);
    /* Outputs `n` to `n + count` of each token, over all k. */
    void (*dot)(const Matrix *matrix, size_t n, size_t count, Dots dots);
    /* The product of a row of unquantised weights with one token. `depth` is a multiple of BLOCK_DEPTH. */
    float (*dot_plain)(const void *weights, expertd_mx_type type, size_t first, const float *inputs,
                       size_t depth);
    /* results[count][width] are outputs `n` onward. */
    void (*store)(const Output *output, TokenPanel panel, size_t n, size_t count, const float *results);
} MxLoops;

extern const MxLoops loops_portable, loops_avx2, loops_avx512;
