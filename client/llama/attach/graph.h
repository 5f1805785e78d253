#pragma once

#include "client/llama/ggml.h"

/* Computes a graph on a CPU backend, with its paged experts taken from the arena. Returns ggml's status. */
int graph_compute(const Ggml *ggml, void *backend, Graph *graph);
