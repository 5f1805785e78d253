/* One paged MUL_MAT_ID, which is ggml's product with experts. Each token that chose an expert gives it a row.
 *
 * The input is converted once. The slices that are resident are then multiplied while the others load, so the
 * order is that of their arrival. Every chunk writes only its own outputs and reads none, so it can be done
 * again after a stale slice. A matmul lasts for one run of a graph, and takes one of two paths:
 *
 * - On the direct path the node becomes a custom op, in which ggml's threads share the slices' chunks. They
 * use expertd's kernels, or else ggml's dot product.
 * - The gathered path is for more rows than those can take. The graph stops before the node. For the slices
 * in hand, a small graph copies each expert's rows together, runs ggml's MUL_MAT_ID, and scatters the
 * results. */
#pragma once

#include "client/llama/compute/session.h"

typedef struct PagedMatmul PagedMatmul;

/* One graph's computation. */
typedef struct {
    Runner runner;
    Session *session;
    _Atomic int n_threads; /* 0 until the direct path has run */
    int error;             /* of its first failure, or 0 */
    char cause[512];

    /* The matmul whose input session->converted holds. Gate and up share it. */
    const PagedMatmul *converter;
    atomic_bool refused_row; /* expertd's own kernels do not take one of its rows. */

    HeldSlices held;
} GraphRun;

struct PagedMatmul {
    GraphRun *run;
    Tensor *node;
    int position; /* in the graph */
    uint32_t group, part;
    uint32_t n_sharing; /* So many matmuls from this one on share its routing. It is 0 once requested. */
    Kernel kernel;
    bool uses_plan; /* expertd's own kernels compute it, rather than ggml's. */

    /* Set by matmul_begin(). */
    const void **inputs; /* of each of the routing's rows, in that order */
    float **outputs;
    size_t input_size;
    uint32_t inputs_per_chunk;
    uint32_t chunk_outputs, chunks_per_slice;

    /* For the direct path. */
    Rounds rounds;
    bool looks_ahead;        /* It is the first of its layer. */
    uint32_t n_score_chunks; /* Lookahead's chunks go before the conversions, in the same round. */
    enum { MATMUL_ATTACHED, MATMUL_CONVERTING, MATMUL_HASHING, MATMUL_MULTIPLYING } state;
};

/* Records the run's first failure, whose cause is this thread's error_text(). Returns false. */
bool graph_run_fail(GraphRun *run, int error);

/* Reads the routing and asks for the slices, unless an earlier matmul has. The ids must be computed. */
bool matmul_request(PagedMatmul *matmul);
void matmul_attach_direct(PagedMatmul *matmul);
/* Returns ggml's status. */
int matmul_compute_gathered(PagedMatmul *matmul);
