/* One run of a graph that llama.cpp gives to a CPU backend, on the thread that gives it.
 *
 * A graph with no paged experts goes straight to ggml. In any other, the nodes that expertd can compute with
 * ggml's bits become custom ops, and the graph runs in sections. It is as it was when the call returns. */
#pragma once

#include "client/llama/ggml.h"

/* Returns ggml's status. */
int graph_compute(const Ggml *ggml, void *backend, Graph *graph);
/* When a router runs on a GPU, the CPU's graph has only a copy of its choice. The router is then the last one
 * in the graph that this thread gave to a GPU before. */
void graph_note_gpu(const Ggml *ggml, const Graph *graph);
