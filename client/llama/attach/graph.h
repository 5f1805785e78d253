#pragma once

#include "client/llama/ggml.h"

/* Computes a graph on a CPU backend, with its paged experts taken from the arena. Returns ggml's status. */
int graph_compute(const Ggml *ggml, void *backend, Graph *graph);

/* Learns each layer's parts and router from the graphs that go by. */

/* When the router runs on a GPU, the CPU's graph has only a copy of its choice. The router is then the last
 * one in the graph that this thread gave to a GPU before. */
void routers_note_gpu_graph(const Ggml *ggml, const Graph *graph);
