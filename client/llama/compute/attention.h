/* Whether expertd's attention gives ggml's own bits, for one FLASH_ATTN_EXT node in the loaded build. */
#pragma once

#include "client/kernels/attention/attention.h"
#include "client/llama/compute/runner.h"

typedef struct {
    struct KnownAttention *known;
    size_t n_known, capacity;
    Scratch nodes, memory;
} AttentionKernels;

/* Describes the node and returns its chain, which has WALK_NONE if ggml must compute it. No graph may be
 * running on the backend. */
AttentionChain attention_kernels_get(AttentionKernels *kernels, const Runner *runner, const Tensor *node,
                                     Attention *ret);
void attention_kernels_deinit(AttentionKernels *kernels);

/* Attention with expertd's own kernels. Like an expert's, the node is a custom op for one run. */

/* Takes over every attention node of the graph that the kernels can compute. */
void attention_nodes_attach(AttentionKernels *kernels, Replacements *replacements, const Runner *runner);
