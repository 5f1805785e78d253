/* Threads that help their caller with the pieces of a job.
 *
 * The caller waits only for pieces that a helper has begun. So a helper that has no core delays nothing. */
#pragma once

#include <stddef.h>

typedef struct Pool Pool;
/* The caller is thread 0. */
typedef void (*PieceFunction)(const void *job, size_t piece, unsigned thread);

/* `n_threads` counts the caller. Returns a negative errno. */
int pool_new(const char *name, unsigned n_threads, Pool **ret);
void pool_free(Pool *pool);
/* Calls `function` for each piece, and returns when all are done. A pool takes one job at a time. */
void pool_share(Pool *pool, PieceFunction function, const void *job, size_t n_pieces);
