/* Chooses the memory to give back when the arena has more than its budget, or has been trimmed.
 *
 * Large holes go first. After that, a round surveys every block, sums their prices by segment, and empties
 * the cheapest segments. A segment holds several of the largest slices, so what remains is never cut into
 * pieces too small to use. Models without clients go first, then what the policies value least, then what
 * clients hold, and pins last. Only a slice with a read in flight cannot go. */
#pragma once

#include "cache/objects.h"

/* Visits a few thousand blocks at most. */
void reclaim_work(Cache *cache);
/* Notes that the budget holds a slice, but no piece of the memory does. The pieces are then joined up, once.
 */
void reclaim_note_misfit(Cache *cache);

/* Queues the release of the whole pages of `hole` that lie between `start` and `end`: the last `most` bytes,
 * rounded up. Returns their block, or NULL if there are none. What lies before them is still `hole`. */
Block *release_pages(Cache *cache, Block *hole, uint64_t start, uint64_t end, uint64_t most);
/* Trims the arena if no model has a client. */
void reclaim_trim_if_unused(Cache *cache);

/* Clears every byte of the arena that belongs to no slice. A departed slice's bytes stay in its hole, and
 * then in the end of the next block that is put there.
 *
 * A cursor goes once from the arena's start to its end, while slices come and go. Behind it nothing is left
 * of any model that was removed before it set out. It waits at a block that is being written to or released.
 */

void scrub_work(Cache *cache);
