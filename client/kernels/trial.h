/* Finds the chains that give a reference's bits. Before the first token, each type and shape of weights
 * has a trial: the reference and each chain get the same data, and only chains that agree in every bit are
 * kept. Numbers of rows for which none is left stay with the reference, as a prompt's products with dense
 * floats do in a build with llamafile's kernels.
 *
 * The data is made so that no wrong chain passes by luck, which a test checks by letting each chain stand
 * in for the reference. One thing is assumed: that ggml has no chain just for numbers of rows between
 * those tried. */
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

/* The ggml of the running program, for one type of weights. */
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
