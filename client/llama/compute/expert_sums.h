/* The weighted sum of each token's experts. llama.cpp makes it a MUL and an ADD for each further expert,
 * which each go through memory and end at a barrier. The MUL does it all instead. Each step has one rounding,
 * so no trial is needed. */
#pragma once

#include "client/llama/compute/runner.h"

/* The processor must have kernels. */
void expert_sums_attach(Replacements *replacements, const Ggml *ggml, const Graph *graph);
