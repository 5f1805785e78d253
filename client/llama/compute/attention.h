/* The FLASH_ATTN_EXT nodes that expertd's own kernels compute, as custom ops for one run of a graph.
 *
 * The first node of each shape is tried against the loaded ggml, and its shape is left to ggml unless a chain
 * gives the same bits. The work is split as the user's threads would split it, however many run. */
#pragma once

#include "client/llama/compute/runner.h"

/* It starts zeroed, and belongs to a session. */
typedef struct {
    struct KnownAttention *known;
    size_t n_known, capacity;
    Scratch nodes, memory;
} AttentionNodes;

/* No graph may be running on the backend. */
void attention_nodes_attach(AttentionNodes *attention, Replacements *replacements, const Runner *runner);
void attention_nodes_deinit(AttentionNodes *attention);
