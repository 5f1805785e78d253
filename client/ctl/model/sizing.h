/* How much memory a model needs beside the arena, and so how large an arena to expect. It is only
 * an estimate, for `plan`: the daemon measures. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t dense, kv_cache, margin, arena;
} Sizing;

/* Set `kv_may_shrink` if the engine chooses the size of the context itself. */
Sizing sizing_for(uint64_t dense, uint64_t kv_cache, bool kv_may_shrink, uint64_t memory);
