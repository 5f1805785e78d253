/* What each instruction set provides, and the quantised rows that pass from one function to the other. */
#pragma once

#include "base/macros.h"
#include "client/kernels/formats.h"
#include "client/kernels/plan.h"

/* With this taken from each quant, the sum of a block's products fits in 16 bits. */
#define Q4_K_CENTRE 7

/* A row for weights in super-blocks is an array of these. */
typedef struct {
    _Alignas(CACHE_LINE) int8_t quants[SUPER_BLOCK];
    int16_t sums16[SUPER_BLOCK / 16], sums32[SUPER_BLOCK / 32];
    int16_t centres[SUPER_BLOCK / 32]; /* sums32 times -Q4_K_CENTRE */
    float d;
} InputSuperBlock;

/* A row for weights in plain blocks is an array of these, and then one of BlockFactors. */
typedef struct {
    int8_t quants[BLOCK];
    int32_t offsets[BLOCK / 4]; /* These cancel the weights' bias, in the sum of each four products. */
} InputBlock;

typedef struct {
    float d, sum; /* The sum is set only for weights that have mins. */
} BlockFactors;

/* A row for floats is one of floats too. For BF16, the same values follow in that type. */

INLINE int code_bits(Format format) {
    return format.entry_size == 4 ? 4 : 2;
}

/* Where a processor multiplies only unsigned bytes by signed ones, signed quants get this bias. */
#define SIGN_BIAS 128

bool quantise_x86(const KernelPlan *plan, const float *from, void *to);
void multiply_avx2(const KernelPlan *plan, Chain chain, const KernelJob *job);
void multiply_avx512(const KernelPlan *plan, Chain chain, const KernelJob *job);
void weighted_sum_x86(const WeightedSum *sum);
