/* Dense weights times a single row, with expertd's own kernels. Once the experts are fast, these products
 * are much of what is left of a token's time. Like an expert's, the node is a custom op for one run. */
#pragma once

#include "client/llama/compute/session.h"

/* Takes over every such node of the graph that the kernels can compute, and returns how many they are. */
size_t dense_matmuls_attach(Session *session, const Runner *runner);
void dense_matmuls_detach(Session *session, const Runner *runner, size_t n_attached);
