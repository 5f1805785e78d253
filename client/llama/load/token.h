/* The token, or batch, that this thread is computing.
 *
 * With a GPU it takes a graph or more for each layer. The model's files are checked before its first use of
 * experts and after its last graph, and the daemon is told of its hits then. So the layers in between make no
 * system call. */
#pragma once

#include "client/llama/load/registry.h"

/* Lends a session for a use of these weights, and begins a token if none is under way. The errors are those
 * of file_watch_admit(). */
int token_borrow(const MappedTensor *weights, Session **ret);

/* Call this after each graph on any backend, with ggml's status. It returns the status to give instead, which
 * is a failure if a file was written to during the token. */
int token_note_graph(const Graph *graph, int status);
