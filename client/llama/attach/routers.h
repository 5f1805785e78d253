/* Learns each layer's parts and router from the graphs that go by. */
#pragma once

#include "client/llama/compute/matmul.h"
#include "client/llama/model/registry.h"

/* When the router runs on a GPU, the CPU's graph has only a copy of its choice. The router is then the last
 * one in the graph that this thread gave to a GPU before. */
void routers_note_gpu_graph(const Ggml *ggml, const Graph *graph);
void routers_learn(const PagedModel *model, const PagedMatmul *matmuls, size_t n_matmuls);
