/* The weighted sum of each token's experts. llama.cpp makes it a MUL and an ADD for each further expert,
 * which each go through memory and end at a barrier. One node does it all, with the same roundings. */
#pragma once

#include "client/llama/compute/runner.h"

/* The processor must have kernels. */
void expert_sums_attach(Replacements *replacements, const Ggml *ggml, const Graph *graph);
