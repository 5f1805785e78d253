/* The MUL_MAT nodes that expertd's own kernels compute, as custom ops for one run of a graph. They run one
 * after another, so they share the session's memory for quantised inputs. */
#pragma once

#include "client/llama/compute/session.h"

/* Takes over every such node of the graph that the kernels can compute.
 * Only the file's own bytes are sure to have their type's layout: a copy may have been repacked. */
void dense_matmuls_attach(Session *session, const Runner *runner, bool (*is_in_file)(const Tensor *));
