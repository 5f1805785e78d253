/* Makes the two loops of every type, for the instruction set of the including file. */
#pragma once

#include "client/kernels/dots.h"
#include "client/kernels/lanes.h"
#include "client/kernels/tile.h"

/* These chains change the innermost loop, so they get a copy of it. */
INLINE Chain other_loop(WeightType type) {
    return type == Q6_K                  ? CHAIN_LANES_SIGNED
           : type == IQ4_NL              ? CHAIN_LANES_JOINED
           : type == BF16 && LANES == 16 ? CHAIN_PAIRS
                                         : CHAIN_NONE;
}

INLINE void multiply_in_registers(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job) {
    if (format.is_float)
        multiply_dots(format, chain, plan, job);
    else
        multiply_lanes(format, chain, plan, job);
}

#define DEFINE_LOOPS(name, ...)                                                                              \
    __attribute__((noinline)) static void lanes_##name(const KernelPlan *plan, Chain chain,                  \
                                                       const KernelJob *job) {                               \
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

#define LIST_LOOPS(name, ...) [name] = {lanes_##name, tiles_##name},

static void run_loop(const KernelPlan *plan, Chain chain, const KernelJob *job) {
    static void (*const loops[][2])(const KernelPlan *, Chain, const KernelJob *) = {EACH_FORMAT(LIST_LOOPS)};

    loops[plan->type][chain == CHAIN_TILE || chain == CHAIN_TILE_UNFUSED](plan, chain, job);
}
