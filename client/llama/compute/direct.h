/* The usual path. For one run of the graph the node becomes a custom op, in which all of ggml's threads
 * share the pieces of whichever slices are resident while the others load. */
#pragma once

#include "client/llama/compute/matmul.h"

void direct_attach(PagedMatmul *matmul);
