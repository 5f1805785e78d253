#include "client/llama/compute/runner.h"

/* From so many positions on, ggml divides one token's attention into a part for each thread. */
#define SPLIT_POSITIONS 512

static int run_on(const Runner *runner, Tensor **nodes, int n_nodes, int n_threads) {
    int *setting = n_threads ? ggml_thread_setting(runner->ggml, runner->backend) : &(int){0};
    Graph *graph = runner->graph;
    Tensor **own_nodes = graph->nodes;
    int n_own = graph->n_nodes, own_threads = *setting;
    uint64_t *uid = runner->ggml->has_graph_uid ? &graph->uid : &(uint64_t){0}, own_uid = *uid;

    if (!n_nodes)
        return STATUS_SUCCESS;
    graph->nodes = nodes;
    graph->n_nodes = n_nodes;
    *setting = n_threads;
    *uid = 0;

    int status = runner->ggml->compute(runner->backend, graph);
    *uid = own_uid;
    *setting = own_threads;
    graph->nodes = own_nodes;
    graph->n_nodes = n_own;
    return status;
}

/* The parts' sums are rounded apart, so the bits depend on their number. expertd's own attention keeps that
 * number on fewer threads, but does not take every node. */
static bool needs_all_threads(const Ggml *ggml, const Tensor *node) {
    return node->op == ggml->op_attention && node->src[ATTENTION_QUERIES]->ne[1] == 1 &&
           node->src[ATTENTION_QUERIES]->ne[3] == 1 && node->src[ATTENTION_KEYS]->ne[1] >= SPLIT_POSITIONS &&
           !node->src[ATTENTION_CELLS];
}

int runner_run(const Runner *runner, Tensor **nodes, int n_nodes) {
    int status = STATUS_SUCCESS, first = 0;

    for (int i = 0; runner->n_threads && status == STATUS_SUCCESS && i < n_nodes; i++)
        if (needs_all_threads(runner->ggml, nodes[i])) {
            status = run_on(runner, nodes + first, i - first, runner->n_threads);
            status = status == STATUS_SUCCESS ? run_on(runner, nodes + i, 1, 0) : status;
            first = i + 1;
        }
    return status == STATUS_SUCCESS ? run_on(runner, nodes + first, n_nodes - first, runner->n_threads)
                                    : status;
}

typedef struct {
    Tensor *node;
    int op;
    int32_t params[N_OP_PARAMS];
} SavedOp;

bool replacements_begin(Replacements *replacements, const Graph *graph) {
    return scratch_reserve(&replacements->saved, (size_t)graph->n_nodes * sizeof(SavedOp));
}

void replace_node(Replacements *replacements, const Ggml *ggml, Tensor *node, CustomFunction function,
                  void *userdata) {
    SavedOp *saved = (SavedOp *)replacements->saved.bytes + replacements->n++;

    *saved = (SavedOp){node, node->op};
    memcpy(saved->params, node->op_params, sizeof(saved->params));
    if (function)
        ggml_make_custom(ggml, node, function, userdata);
    else
        node->op = OP_NONE;
}

void replacements_undo(Replacements *replacements) {
    while (replacements->n) {
        const SavedOp *saved = (const SavedOp *)replacements->saved.bytes + --replacements->n;

        saved->node->op = saved->op;
        memcpy(saved->node->op_params, saved->params, sizeof(saved->params));
    }
}
