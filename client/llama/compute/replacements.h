/* Nodes of the caller's graph that expertd computes itself. They are changed for one run and then put back,
 * since llama.cpp uses a graph again for the next token. */
#pragma once

#include "base/array.h"
#include "client/llama/ggml.h"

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
