/* Attention with expertd's own kernels. Like an expert's, the node is a custom op for one run. */
#pragma once

#include "client/llama/compute/session.h"

/* Takes over every attention node of the graph that the kernels can compute, and returns how many they are.
 */
size_t attention_nodes_attach(Session *session, const Runner *runner);
void attention_nodes_detach(Session *session, size_t n_attached);
