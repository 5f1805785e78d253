/* Asks for the rows that a graph will look up in the model's tables, all at once.
 *
 * A large table is not kept in memory. Each row would otherwise be a page fault that waits for the disk by
 * itself, and reads its neighbours too. */
#pragma once

#include "client/llama/ggml.h"

/* Call this before each run of a graph on the CPU. */
void rows_read_ahead(const Ggml *ggml, const Graph *graph);
