/* The arena's memory. It is committed from the front, in huge pages, a little ahead of need, so that an
 * unused arena costs nothing and reads never fault. One job at a time changes it; while that runs, the calls
 * below do nothing, and are to be repeated. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/shared.h"
#include "daemon/workers.h"

typedef struct {
    Shared memory;
    uint64_t committed;
    uint64_t target; /* above `committed` while the job commits */
    bool releasing;
    uint64_t sweep_at; /* 0 if none is due */
    Job job;
} Arena;

int arena_init(Arena *arena, uint64_t size);
void arena_deinit(Arena *arena);

void arena_commit_more(Arena *arena, uint64_t budget);
/* Nothing above `budget` may be in use. */
void arena_release_above(Arena *arena, uint64_t budget);
/* Releases again a second later, since a client that was reading can fault a hole back in.
 * Returns when that is due; UINT64_MAX if it is not. */
uint64_t arena_sweep(Arena *arena);

uint64_t arena_real_size(const Arena *arena);
