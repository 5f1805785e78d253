/* Takes memory away from the arena. It chooses the pages, and the caller releases them.
 *
 * To shrink, it gives up large holes first. After that, a round surveys every block, sums their prices by
 * segment, and empties the cheapest segments. A segment holds several of the largest slices, so what
 * remains is never cut into fragments too small to use. Models without clients go first, then what the
 * policies value least, then what clients hold, and pins last. Only a slice with a read in flight cannot
 * go.
 *
 * A trim gives up the holes alone. A scrub also clears every other byte that belongs to no slice, since a
 * departed slice's bytes stay in its hole, and then in the end of the next block that is put there. It
 * goes once from the arena's start to its end, while slices come and go, and waits at a block that is
 * being written to or released. Behind it nothing is left of any model that was removed before it set out. */
#pragma once

#include "cache/objects.h"

void reclaim_work(Cache *cache);
/* Notes that the arena is large enough for a slice, but no fragment of it is. They are joined up, once. */
void reclaim_note_misfit(Cache *cache);
/* Trims the arena if no model has a client. */
void reclaim_trim_if_unused(Cache *cache);
