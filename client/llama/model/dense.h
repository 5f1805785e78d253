/* The pages of the dense weights, which llama.cpp reads through its own mapping.
 *
 * The daemon leaves room for page cache that is mapped, so the weights that every token reads stay in memory,
 * in one copy for all processes, and nothing is locked. The rest must not look as if it were in use: the
 * originals of weights that were repacked or sent to a GPU, and the rows of a table that were looked up once.
 * Their pages are taken out of the mapping. They stay in the page cache, and come back if they are touched.
 *
 * So a large table is not in memory, and the rows that a graph will look up are asked for all at once. Each
 * would otherwise be a page fault that waits for the disk by itself, and reads its neighbours too. */
#pragma once

#include "client/llama/ggml.h"

/* Call this before each run of a graph on the CPU. */
void dense_prepare(const Ggml *ggml, const Graph *graph);
