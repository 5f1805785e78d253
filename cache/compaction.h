/* Packs pinned slices at the front, so that they never cut the rest into fragments too small to use, and
 * so that the other pages can be released without them. It rests while pins give way.
 *
 * A gap among the pins is filled with the last pin, so the bytes copied are in proportion to what changed.
 * What lies in the gap moves to a hole further back, or is evicted if there is none or reads need the
 * room. Packing waits for slices that a client holds, unless the arena must shrink. */
#pragma once

#include "cache/objects.h"

/* Copies a few megabytes at most. `crowded` means that a read is waiting for room. */
void compaction_work(Cache *cache, bool crowded);
