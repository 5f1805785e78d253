/* Models that need no copy in the arena, because they fit in memory and their clients map them.
 *
 * 1. With `Arena=auto`, a model is mapped if its first client offers that, and it fits in the arena's size
 *    beside what the arena holds and the other mapped models.
 * 2. It moves to the arena when it no longer fits, or when anything wants a slice of it there. Its clients
 *    see that in the directory at their next request. It then stays until its last client has gone, so
 *    that a neighbour that comes and goes cannot make it move again and again.
 * 3. Its pages count as free memory until its clients have let go of them. So the arena's size is what it
 *    could have in their place. */
#pragma once

#include "daemon/core/daemon.h"

/* Call this when a client opens a model to run it, with its offer or 0. Returns whether it is mapped. */
bool mapped_admit(Daemon *daemon, ModelRecord *model, uint64_t bytes);
/* Call this when a client asks for slices of the model. */
void mapped_note_request(ModelRecord *model);
/* Call this after every event, before reads are started. */
void mapped_update(Daemon *daemon);
