/* Products of weights and rows of floats, with the bits that ggml gives.
 *
 * A quantised product is integer sums, which are exact in any order, and then a short chain of float
 * operations for each block. These kernels keep the chain and rearrange the rest. Which chain a ggml uses
 * depends on its version, its compiler and the number of rows, so trial.h finds that out. */
#pragma once

#include "client/kernels/plan.h"

/* Returns the best that this processor has. */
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

/* kernel_isa() must not be ISA_NONE. */
void kernel_weighted_sum(const WeightedSum *sum);
