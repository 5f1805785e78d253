/* The token, or batch, that this thread is computing.
 *
 * With a GPU it takes a graph or more for each layer. The model's files are checked before its first use of
 * experts and after its last graph, and the daemon is told of its hits then. So the layers in between make no
 * system call. If the check finds the model lost, the process ends. */
#pragma once

#include "client/llama/model/registry.h"

/* A context is known by its CPU backend, which computes each token's first graph. */
void token_enter_context(const void *backend);
/* Call this when the backend is freed. */
void token_leave_context(const void *backend);

/* Gives the session for a use of these weights, and begins a token if none is under way. It fails with -EBADF
 * if the model's files are out of reach. */
int token_session(const MappedTensor *weights, Session **ret);

/* Call this after each graph on any backend, with ggml's status. It returns the status to give instead, which
 * is a failure if the token mixed old and new experts. */
int token_note_graph(const Graph *graph, int status);
