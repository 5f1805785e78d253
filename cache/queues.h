/* The order of reads. Each device has a queue of its own, so a slow one holds up only its own clients.
 *
 * 1. A queue keeps its device's window of bytes in flight, and reads large slices in pieces.
 * 2. The classes go in order: demand, read-ahead, guesses, background. A piece has the class of whoever wants
 *    it most when it is issued, so a demand for a slice promotes the rest of it.
 * 3. The lower classes fill only part of the window, so that a demand read finds little in front of it.
 * 4. Within a class, the client that has been served the fewest bytes goes first.
 * 5. Demand reads that find no room in the arena form one line, whatever their devices. Nobody may pass it,
 *    or small slices could starve a large one. A line that does not move is opened for a while. */
#pragma once

#include "cache/objects.h"

/* Adds the owner to its device's queue. It returns false when out of memory. */
bool queues_attach(Cache *cache, ReadOwner *owner, const ReadLimits *device);
void queues_detach(Cache *cache, ReadOwner *owner);
