/* Keeps in memory the dense weights that llama.cpp multiplies straight from its mapping of the file. Every
 * token reads all of them, so under memory pressure the kernel would evict and reread them without end.
 *
 * They are locked. Without the right to lock, they are watched, and at the first sign of pressure replaced by
 * anonymous copies. Embedding tables, and the originals of repacked weights, stay evictable. */
#pragma once

#include "client/llama/compute/session.h"
#include "client/llama/ggml.h"

/* Call this before each run of a graph that has paged experts. */
void dense_keep(const Ggml *ggml, const Graph *graph, Session *session);
