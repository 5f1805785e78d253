/* Keeps this process's mapping of the dense weights down to those that it uses.
 *
 * The daemon leaves room for page cache that is mapped, so the weights that every token reads stay in memory,
 * in one copy for all processes, and nothing is locked. The rest must not look as if it were in use: the
 * originals of weights that were repacked or sent to a GPU, and the rows of a table that were looked up once.
 * Their pages are taken out of the mapping. They stay in the page cache, and come back if they are touched.
 */
#pragma once

#include "client/llama/ggml.h"

/* Call this before each run of a graph on the CPU. */
void dense_unmap_unused(const Ggml *ggml, const Graph *graph);

/* Asks for the rows that a graph will look up in the model's tables, all at once.
 *
 * A large table is not kept in memory. Each row would otherwise be a page fault that waits for the disk by
 * itself, and reads its neighbours too. */

/* Call this before each run of a graph on the CPU. */
void rows_read_ahead(const Ggml *ggml, const Graph *graph);
