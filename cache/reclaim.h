/* Chooses the memory to give back when the arena has more than its budget, or has been trimmed.
 *
 * Large holes go first. After that, a round surveys every block, sums their prices by segment, and empties
 * the cheapest segments. A segment holds several of the largest slices, so what remains is never cut into
 * pieces too small to use. Models without clients go first, then what the policies value least, then what
 * clients hold, and pins last. Only a slice with a read in flight cannot go. */
#pragma once

#include "cache/objects.h"

/* Visits a few thousand blocks at most. */
void reclaim_tend(Cache *cache);
/* Notes that the budget holds a slice, but no piece of the memory does. The pieces are then joined up, once.
 */
void reclaim_note_misfit(Cache *cache);
