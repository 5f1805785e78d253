/* Makes the two loops of every type, for the instruction set of the including file. */
#pragma once

#include "client/kernels/matmul/dots.h"
#include "client/kernels/matmul/strips.h"
#include "client/kernels/matmul/tiles.h"

/* These chains change the innermost loop, so they get a copy of it. */
INLINE Chain other_loop(WeightType type) {
    return type == Q6_K                  ? CHAIN_LANES_SIGNED
           : type == IQ4_NL              ? CHAIN_LANES_JOINED
           : type == BF16 && LANES == 16 ? CHAIN_PAIRS
                                         : CHAIN_NONE;
}

/* So many rows stay in the first cache while all the job's weights go past. */
INLINE void multiply_rows(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job,
                          uint32_t row, int n_rows) {
    for (size_t output = job->first_output; output < job->end_output;
         output += format.is_float ? LANES : STRIP_OUTPUTS)
        if (format.is_float)
            multiply_dot_block(format, chain, plan, job, output, row, n_rows);
        else
            multiply_strip(format, chain, plan, job, output, row, n_rows);
}

INLINE void multiply_in_registers(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job) {
    int most = format.is_float ? DOT_ROWS : STRIP_INPUTS;
    uint32_t row = 0;

    for (; row + most <= job->n_rows; row += most)
        multiply_rows(format, chain, plan, job, row, most);
    for (; row + 2 <= job->n_rows; row += 2)
        multiply_rows(format, chain, plan, job, row, 2);
    for (; row < job->n_rows; row++)
        multiply_rows(format, chain, plan, job, row, 1);
}

#define DEFINE_LOOPS(name, ...)                                                                              \
    __attribute__((noinline)) static void strips_##name(const KernelPlan *plan, Chain chain,                 \
                                                        const KernelJob *job) {                              \
        if (other_loop(name) && chain == other_loop(name))                                                   \
            multiply_in_registers(format_of(name), other_loop(name), plan, job);                             \
        else                                                                                                 \
            multiply_in_registers(format_of(name),                                                           \
                                  other_loop(name) || format_of(name).is_float ? CHAIN_LANES : chain, plan,  \
                                  job);                                                                      \
    }                                                                                                        \
    __attribute__((noinline)) static void tiles_##name(const KernelPlan *plan, Chain chain,                  \
                                                       const KernelJob *job) {                               \
        if (format_of(name).group)                                                                           \
            multiply_tiles(format_of(name), chain, plan, job);                                               \
    }

EACH_FORMAT(DEFINE_LOOPS)

#define LIST_LOOPS(name, ...) [name] = {strips_##name, tiles_##name},

static void run_loop(const KernelPlan *plan, Chain chain, const KernelJob *job) {
    static void (*const loops[][2])(const KernelPlan *, Chain, const KernelJob *) = {EACH_FORMAT(LIST_LOOPS)};

    loops[plan->type][chain == CHAIN_TILE || chain == CHAIN_TILE_UNFUSED](plan, chain, job);
}
