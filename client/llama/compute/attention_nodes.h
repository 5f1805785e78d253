/* Attention with expertd's own kernels. Like an expert's, the node is a custom op for one run. */
#pragma once

#include "client/llama/compute/session.h"

/* Takes over every attention node of the graph that the kernels can compute. */
void attention_nodes_attach(Session *session, const Runner *runner);
