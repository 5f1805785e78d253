/* Rearranges the arena: packs pinned slices at its front, so that they never cut the rest into pieces too
 * small to use, and empties what lies beyond a lowered budget. Leases give way to both; generations keep the
 * clients right. */
#pragma once

#include "cache/cache.h"

typedef enum {
    COMPACTION_DONE,
    COMPACTION_UNFINISHED, /* call again soon */
    COMPACTION_BLOCKED,    /* by a read in flight */
} Compaction;

/* Copies a few megabytes at most. */
Compaction compaction_step(Cache *cache, char *arena);

/* How much of an arena of `budget` pins may take. The rest is for demand reads. */
uint64_t compaction_pin_limit(const Cache *cache, uint64_t budget);
