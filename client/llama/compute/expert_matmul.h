/* One paged MUL_MAT_ID, and the steps of its computation that both paths share.
 * Every chunk writes only its own outputs and reads none, so it can be done again after a stale slice. */
#pragma once

#include "client/llama/compute/session.h"

typedef struct PagedMatmul PagedMatmul;

/* One graph's computation. */
typedef struct {
    Runner runner;
    Session *session;
    _Atomic int n_threads; /* 0 until the direct path has run */
    bool failed;
    char cause[512];

    /* The matmul whose input session->converted holds. Gate and up share it. */
    const PagedMatmul *converter;
    atomic_bool refused_row; /* expertd's own kernels do not take one of its rows. */

    HeldSlices held; /* the wave */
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
    uint32_t n_score_chunks; /* They go before the conversions, in the same round. */
    enum { MATMUL_ATTACHED, MATMUL_CONVERTING, MATMUL_HASHING, MATMUL_MULTIPLYING } state;
};

/* Records the first failure of the run, from any thread's error_text(). Returns false. */
bool graph_run_fail(GraphRun *run);

/* Reads the routing and asks for the slices, unless an earlier matmul has. The ids must be computed. */
bool matmul_request(PagedMatmul *matmul);
/* Calls matmul_request() and prepares the input. Returns how many chunks matmul_convert() must do, or -1. */
int matmul_begin(PagedMatmul *matmul);
void matmul_convert(const PagedMatmul *matmul, uint32_t chunk);

/* Releases the last wave and takes the next, of about `most_bytes` of weights and `most_rows` at most.
 * False when the matmul is done or has failed. */
bool take_next_slices(PagedMatmul *matmul, size_t most_bytes, uint32_t most_rows);

/* Computes some outputs for all of the slice's rows, of which ggml's kernel takes most_dot_rows at most. */
void matmul_multiply(const PagedMatmul *matmul, const expertd_slice *slice, uint32_t chunk);

/* The usual path. For one run of the graph the node becomes a custom op, in which all of ggml's threads
 * share the chunks of whichever slices are resident while the others load. */

void direct_attach(PagedMatmul *matmul);

/* The path for rows that only ggml's MUL_MAT_ID can multiply. The graph has stopped before the node. For each
 * wave of resident slices, a small graph gathers each expert's rows, runs ggml's own MUL_MAT_ID on them, and
 * scatters the results. Meanwhile the daemon reads the next wave. */

/* Returns ggml's status. */
int gathered_compute(PagedMatmul *matmul);
