/* Finds the chains that give a reference's bits, by comparing them on data made to tell chains apart. */
#pragma once

#include "client/kernels/kernels.h"
#include "client/kernels/reference.h"

#define ALL_CHAINS (~0U)

/* `chains` has a bit for each Chain that may be tried. If none agrees, the plan allows no rows. */
KernelPlan kernel_trial(Isa isa, int type, size_t n_inputs, size_t n_outputs, unsigned chains,
                        const Reference *reference);
void kernel_plan_deinit(KernelPlan *plan);

/* Makes random weights whose blocks have scales of like size, so that the rounding of each shows in a sum. */
void trial_fill_weights(int type, uint64_t *random, uint8_t *weights, size_t size);
