/* Products of dense weights, with expertd's own kernels. Like an expert's, the node is a custom op for one
 * run. */
#pragma once

#include "client/llama/compute/session.h"

/* Takes over every such node of the graph that the kernels can compute.
 * Only the file's own bytes are sure to have their type's layout: a copy may have been repacked. */
void dense_matmuls_attach(Session *session, const Runner *runner, bool (*is_in_file)(const Tensor *));
