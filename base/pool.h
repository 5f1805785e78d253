/* Threads that help their caller with the chunks of a job.
 *
 * The caller waits only for chunks that a helper has begun. So a helper that has no core delays nothing. */
#pragma once

#include <stddef.h>

typedef struct Pool Pool;
/* The caller is thread 0. */
typedef void (*ChunkFunction)(const void *job, size_t chunk, unsigned thread);

/* `n_threads` counts the caller. Returns a negative errno. */
int pool_new(const char *name, unsigned n_threads, Pool **ret);
void pool_free(Pool *pool);
/* Calls `function` for each chunk, and returns when all are done. A pool takes one job at a time. */
void pool_share(Pool *pool, ChunkFunction function, const void *job, size_t n_chunks);
