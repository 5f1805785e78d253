/* The arena's memory. It is committed from the front, in huge pages, as it is needed, so that an unused arena
 * costs nothing and reads never fault. One change is made at a time; while that runs, the calls below do
 * nothing, and are to be repeated. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/io/workers.h"
#include "daemon/memory/sealed_memfd.h"

/* In a virtual machine, one core can be slower to get new memory than the drive is to fill it. */
#define ARENA_LANES 4

typedef struct Arena Arena;

typedef struct {
    Job job;
    Arena *arena;
    uint64_t start, end;
} Lane;

struct Arena {
    SealedMemfd memory;
    uint64_t committed;
    uint64_t target; /* above `committed` while the lanes commit */
    bool releasing;
    uint64_t sweep_at; /* 0 if none is due */
    Lane lanes[ARENA_LANES];
    size_t n_running;
};

int arena_init(Arena *arena, uint64_t size);
void arena_deinit(Arena *arena);

/* A little on one core; or, if it is `awaited`, up to as much again as there is, on several. */
void arena_commit_more(Arena *arena, uint64_t budget, bool awaited);
/* Nothing above `budget` may be in use. */
void arena_release_above(Arena *arena, uint64_t budget);
/* Releases again a second later, since a client that was reading can fault a hole back in.
 * Returns when that is due; UINT64_MAX if it is not. */
uint64_t arena_sweep(Arena *arena);

uint64_t arena_real_size(const Arena *arena);
