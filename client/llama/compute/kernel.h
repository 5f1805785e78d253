/* Which short cuts give ggml's own bits, for one type and shape of weights in the loaded build. They are
 * expertd's kernels, ggml's dot product, and converting the input beforehand. ggml picks its kernel by type,
 * CPU and number of rows, so each is tried at the shape's first use, and not taken if a bit differs. A
 * session keeps the results. */
#pragma once

#include "client/kernels/kernels.h"
#include "client/llama/compute/runner.h"
#include "proto/run_stats.h"

/* From 8 rows an expert, recent builds use a tiled kernel that is faster and rounds differently. */
#define MOST_DOT_ROWS 7

typedef struct {
    KernelPlan plan; /* expertd's own kernels. The rest is for the rows that they do not take. */

    void (*convert)(const float *from, void *to, int64_t n); /* NULL to leave the input as it is */
    int input_type;                                          /* The input's type after conversion. */
    __typeof__(((CpuTraits *)0)->vec_dot) dot;
    uint32_t most_dot_rows; /* for more rows of one expert, only ggml's kernel will do */
} Kernel;

/* Returns the most rows of one expert that can be multiplied in chunks, with no graph of ggml's. */
static inline uint32_t kernel_most_chunk_rows(const Kernel *kernel) {
    return kernel->plan.few ? kernel_most_rows(&kernel->plan) : kernel->most_dot_rows;
}

/* Returns how many outputs make a chunk, for weights with rows of this size. It may exceed a tiny `most`. */
static inline size_t kernel_chunk_outputs(size_t row_size, size_t most) {
    return MAX(align_down(MIN(CHUNK_BYTES / row_size, most), KERNEL_OUTPUTS), KERNEL_OUTPUTS);
}

/* What a trial needs in order to have ggml compute a node like this one. */
typedef struct {
    const Runner *runner;
    const Tensor *node;
} NodeOnTrial;

typedef struct {
    struct KnownKernel *known;
    size_t n_known, capacity;
} Kernels;

/* Returns the kernel for a MUL_MAT_ID or MUL_MAT node. No graph may be running on the backend. */
Kernel kernels_get(Kernels *kernels, const Runner *runner, const Tensor *node);
/* The best instruction set that both the processor and $EXPERTD_KERNELS allow. */
Isa kernel_allowed_isa(void);
/* Tells the closing line whose kernel takes this type. */
void kernel_note_use(int type, Isa isa, KernelUse how);
void kernels_deinit(Kernels *kernels);
