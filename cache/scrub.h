/* Clears every byte of the arena that belongs to no slice. A departed slice's bytes stay in its hole, and
 * then in the end of the next block that is put there.
 *
 * A cursor goes once from the arena's start to its end, while slices come and go. Behind it nothing is left
 * of any model that was removed before it set out. It waits at a block that is being written to or released.
 */
#pragma once

#include "cache/objects.h"

void scrub_tend(Cache *cache);
