/* Finds the chains that give a reference's bits, by comparing them on data made to tell chains apart. */
#pragma once

#include "client/kernels/kernels.h"

/* Every matrix is contiguous. */
typedef struct {
    const void *weights;
    size_t n_inputs, n_outputs;
    uint32_t n_rows;
    const float *inputs;
    float *outputs;
} Product;

typedef struct {
    bool (*multiply)(void *userdata, const Product *product);
    void *userdata;
} Reference;

#define ALL_CHAINS (~0U)

/* `chains` has a bit for each Chain that may be tried. If none agrees, the plan allows no rows. */
KernelPlan kernel_trial(Isa isa, int type, size_t n_inputs, size_t n_outputs, unsigned chains,
                        const Reference *reference);
void kernel_plan_deinit(KernelPlan *plan);

/* Makes random weights whose blocks have scales of like size, so that the rounding of each shows in a sum. */
void trial_fill_weights(int type, uint64_t *random, uint8_t *weights, size_t size);

/* The trials' data, which is the same in every run. */
static inline uint32_t trial_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(*state >> 32);
}
