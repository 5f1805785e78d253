/* Which short cuts give ggml's own bits, for one type and shape of expert in the loaded build.
 * ggml picks its kernel by type, CPU and number of rows, so this is tried out rather than assumed. */
#pragma once

#include "client/llama/compute/runner.h"

/* From 8 rows an expert, recent builds use a tiled kernel that is faster and rounds differently. */
#define MOST_DOT_ROWS 7

typedef struct {
    void (*convert)(const float *from, void *to, int64_t n); /* NULL to leave the input as it is */
    int input_type;                                          /* The input's type after conversion. */
    __typeof__(((CpuTraits *)0)->vec_dot) dot;
    uint32_t most_dot_rows; /* for more rows of one expert, only ggml's kernel will do */
} Kernel;

typedef struct {
    struct KnownKernel *known;
    size_t n_known, capacity;
} Kernels;

/* Returns the kernel for a MUL_MAT_ID node. No graph may be running on the backend. */
Kernel kernels_get(Kernels *kernels, const Runner *runner, const Tensor *node);
void kernels_deinit(Kernels *kernels);
