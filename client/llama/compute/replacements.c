#include "client/llama/compute/replacements.h"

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
