/* The arena's memory. It is committed from the front, in huge pages, a little ahead of need, so that an
 * unused arena costs nothing and reads never fault. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/shared.h"
#include "daemon/workers.h"

typedef struct {
    Shared memory;
    uint64_t committed;
    uint64_t target; /* above `committed` while the job runs */
    Job job;
} Arena;

int arena_init(Arena *arena, uint64_t size);
void arena_deinit(Arena *arena);

/* Starts to raise `committed`, unless that is under way or complete. */
void arena_commit_more(Arena *arena);
uint64_t arena_real_size(const Arena *arena);
