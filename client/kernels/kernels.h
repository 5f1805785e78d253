/* Products of weights and rows of floats, with the bits that ggml gives. A row is one token's input.
 *
 * A quantised product is integer sums, which are exact in any order, and then a few float operations for
 * each block. One particular sequence of those is a chain. A kernel follows ggml's chain, and is free to
 * rearrange the rest. Where the weights are floats, every step belongs to the chain. Which chain a ggml
 * uses depends on its version, its compiler and the number of rows, so trial.h finds that out.
 *
 * The kernels have no state and no threads: the caller owns every buffer, and any thread may do any job.
 * Weights are used as the file stores them and never repacked, so that all processes can share their
 * bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/isa.h"

/* A job's outputs begin and end at multiples of this, which is the most that any loop takes at a time. */
#define KERNEL_OUTPUTS 32

typedef enum {
    CHAIN_NONE,
    CHAIN_LANES,         /* Eight float sums, each of four weights in every 32, are added up at the end. */
    CHAIN_LANES_UNFUSED, /* The same, but the sum of the mins rounds its products. */
    CHAIN_LANES_SIGNED,  /* The same, but each lane takes off its own share of Q6_K's bias. */
    CHAIN_LANES_JOINED,  /* The same, but IQ4_NL's odd blocks have no sums of their own. */
    CHAIN_TILE,          /* There is one float sum, with a term for each super-block. */
    CHAIN_TILE_UNFUSED,  /* The same, but it rounds its products. */
    /* The rest are for floats, where the width of ggml's vectors decides which products share a sum. */
    CHAIN_AVX2,
    CHAIN_AVX512,
    CHAIN_PAIRS, /* AVX-512's instruction for BF16 adds two products at a time. */
    N_CHAINS
} Chain;

/* It covers the IQ2 and IQ3 types. A larger table takes longer to go through than to load from. */
#define MOST_CODES 1024

/* The table of an IQ1, IQ2 or IQ3 type. */
typedef struct {
    _Alignas(64) uint8_t quants[2048 * 8];
    /* A smaller table is here again with a word for each entry, whose fields pick levels. The low byte has
     * the fields of the even weights. */
    uint16_t codes[MOST_CODES];
    uint8_t levels[16];
} Codebook;

/* How one type and shape of weights is multiplied. A trial makes it, and it never changes afterwards. */
typedef struct {
    Isa isa;
    int type; /* as GGUF numbers it */
    size_t n_inputs;
    /* Super-blocks' inputs are scaled and rounded in one fused step, and F16's are not rounded. */
    bool rounds_less;
    const Codebook *codebook; /* for the types that have one */

    /* Up to `few_rows` rows take the first chain, and more take the second, unless that is CHAIN_NONE. */
    uint32_t few_rows;
    Chain few, many;
} KernelPlan;

typedef struct {
    const uint8_t *weights; /* the whole matrix, with a row for each output */
    size_t first_output, end_output;
    uint32_t n_rows;
    const void *const *inputs; /* from kernel_quantise() */
    float *const *outputs;
} KernelJob;

/* The length of a weighted sum's rows is a multiple of this, whose totals stay in registers. */
#define SUM_STEP 64

/* Each row of `terms` is multiplied by its weight, and the rounded products are added in order. */
typedef struct {
    const float *terms, *weights;
    size_t n_terms, stride, length;
    float *products; /* It may be `terms`. */
    float *total;
} WeightedSum;

/* Returns the best that this processor has and the kernels can use: with AVX-512, they need VNNI. */
Isa kernel_isa(void);
const char *kernel_isa_name(Isa isa);
/* Only the plan's type and instruction set count. */
bool kernel_has_chain(const KernelPlan *plan, Chain chain);

/* Returns the most rows that a job may have. */
static inline uint32_t kernel_most_rows(const KernelPlan *plan) {
    return plan->many ? UINT32_MAX : plan->few_rows;
}

/* The bytes that one quantised row takes. It must start at a cache line, and then so does the next. */
size_t kernel_input_size(const KernelPlan *plan);
bool kernel_shares_inputs(const KernelPlan *a, const KernelPlan *b);
/* Types of plain blocks take only finite rows. ggml turns other values into a quant of -128, whose products
 * depend on the instructions that it was built for, so such a row is left to ggml's own dot product. */
bool kernel_takes_any_row(int type);
/* Returns whether the kernels take this row. */
bool kernel_quantise(const KernelPlan *plan, const float *from, void *to);

/* It reads no output, and is safe whatever the weights' bytes are, even if they change meanwhile. */
void kernel_multiply(const KernelPlan *plan, const KernelJob *job);

/* Adds up a token's experts in one pass, where ggml takes a pass through memory for each. kernel_isa() must
 * not be ISA_NONE. */
void kernel_weighted_sum(const WeightedSum *sum);

/* matmul/ defines these. Only kernels.c calls them, since it knows what the processor has. */
bool quantise_x86(const KernelPlan *plan, const float *from, void *to);
void multiply_avx2(const KernelPlan *plan, Chain chain, const KernelJob *job);
void multiply_avx512(const KernelPlan *plan, Chain chain, const KernelJob *job);
void weighted_sum_x86(const WeightedSum *sum);
