/* The path for rows that only ggml's MUL_MAT_ID can multiply. The graph has stopped before the node. For each
 * wave of resident slices, a small graph gathers each expert's rows, runs ggml's own MUL_MAT_ID on them, and
 * scatters the results. Meanwhile the daemon reads the next wave. */
#pragma once

#include "client/llama/compute/matmul.h"

/* Returns ggml's status. */
int gathered_compute(PagedMatmul *matmul);
