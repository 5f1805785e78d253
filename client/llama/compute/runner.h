/* The caller's graph and backend, borrowed for one call of graph_compute.
 *
 * Any list of nodes can be run, with all or some of the caller's threads. It is lent to the caller's own
 * graph, which knows how often each tensor is used, so that ggml fuses ops as it would have done. Nodes that
 * expertd computes itself are replaced for one run and then put back, since llama.cpp uses a graph again for
 * the next token. */
#pragma once

#include "base/array.h"
#include "client/llama/compute/rounds.h"
#include "client/llama/ggml.h"

typedef struct {
    const Ggml *ggml;
    void *backend;
    Graph *graph;
    Lanes *lanes;  /* for the custom ops among the nodes */
    int n_threads; /* unless 0, fewer than the caller has set */
} Runner;

/* Returns ggml's status. */
int runner_run(const Runner *runner, Tensor **nodes, int n_nodes);

/* ggml's MUL_MAT_ID for one expert. */
typedef struct {
    Tensor node, weights, inputs, ids;
} OneExpert;

/* Builds a MUL_MAT_ID like `model`, but with contiguous rows that all go to the matrix at `weights`. */
static inline Tensor *one_expert_init(OneExpert *op, const Ggml *ggml, const Tensor *model,
                                      const void *weights, int input_type, const void *inputs,
                                      uint32_t n_rows, float *results) {
    static const int32_t only_expert = 0;
    const Tensor *all = model->src[0];

    op->weights = ggml_tensor_over(ggml, all->type, all->ne[0], all->ne[1], 1, weights);
    op->inputs = ggml_tensor_over(ggml, input_type, all->ne[0], 1, n_rows, inputs);
    op->ids = ggml_tensor_over(ggml, TYPE_I32, 1, n_rows, 1, &only_expert);
    op->ids.nb[1] = 0;
    op->node = ggml_tensor_over(ggml, TYPE_F32, all->ne[1], 1, n_rows, results);
    op->node.op = ggml->op_mul_mat_id;
    memcpy(op->node.op_params, model->op_params, sizeof(model->op_params));
    op->node.src[0] = &op->weights;
    op->node.src[1] = &op->inputs;
    op->node.src[2] = &op->ids;
    return &op->node;
}

/* It starts zeroed. */
typedef struct {
    Scratch saved;
    size_t n;
} Replacements;

/* Makes room to replace each node of the graph once. False if out of memory. */
bool replacements_begin(Replacements *replacements, const Graph *graph);
/* Makes the node call `function` on every thread. If that is NULL, ggml skips the node. */
void replace_node(Replacements *replacements, const Ggml *ggml, Tensor *node, CustomFunction function,
                  void *userdata);
void replacements_undo(Replacements *replacements);
