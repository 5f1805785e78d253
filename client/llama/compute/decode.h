/* The path for few tokens. For one run of the graph the node becomes a custom op, in which all of ggml's
 * threads share the rows of whichever slices are resident while the others load. */
#pragma once

#include "client/llama/compute/matmul.h"

void decode_attach(PagedMatmul *matmul);
/* Restores the node, if it was attached. */
void decode_detach(PagedMatmul *matmul);
