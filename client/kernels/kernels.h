/* Products of quantised weights and rows of floats, with the bits that ggml gives.
 *
 * Such a product is integer sums, which are exact in any order, and then a short chain of float operations
 * for each block. These kernels keep the chain and rearrange the rest. Which chain a ggml uses depends on its
 * version, its compiler and the number of rows, so trial.h finds that out. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A job's outputs begin and end at multiples of this. */
#define KERNEL_OUTPUTS 32

typedef enum { ISA_NONE, ISA_AVX2, ISA_AVX512 } Isa;

typedef enum {
    CHAIN_NONE,
    CHAIN_LANES,         /* Eight float sums, each of four weights in every 32, are added up at the end. */
    CHAIN_LANES_UNFUSED, /* The same, but the sum of the mins rounds its products. */
    CHAIN_LANES_SIGNED,  /* The same, but each lane takes off its own share of Q6_K's bias. */
    CHAIN_TILE,          /* There is one float sum, with a term for each super-block. */
    CHAIN_TILE_UNFUSED,  /* The same, but it rounds its products. */
    N_CHAINS
} Chain;

typedef struct {
    Isa isa;
    int type; /* as GGUF numbers it */
    size_t n_inputs;
    bool rounds_once;        /* Inputs are scaled and rounded in one fused step. */
    const uint8_t *codebook; /* for the types that have one */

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

/* Returns the best that this processor has. */
Isa kernel_isa(void);
const char *kernel_isa_name(Isa isa);
bool kernel_has_chain(int type, Chain chain);

/* Returns the most rows that a job may have. */
static inline uint32_t kernel_most_rows(const KernelPlan *plan) {
    return plan->many ? UINT32_MAX : plan->few_rows;
}

/* The bytes that one quantised row takes. It must start at a cache line, and then so does the next. */
size_t kernel_input_size(const KernelPlan *plan);
bool kernel_shares_inputs(const KernelPlan *a, const KernelPlan *b);
void kernel_quantise(const KernelPlan *plan, const float *from, void *to);

/* It reads no output, and is safe whatever the weights' bytes are, even if they change meanwhile. */
void kernel_multiply(const KernelPlan *plan, const KernelJob *job);
