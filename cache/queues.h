/* A device's queue: the clients that read from it, and the count of its pieces in flight. Each device has
 * its own, so a slow one holds up only its own clients. A queue lasts while it has an owner or a piece.
 * order.c chooses what goes into it. */
#pragma once

#include "cache/objects.h"

/* Adds the owner to its device's queue. It returns false when out of memory. */
bool queues_attach(Cache *cache, ReadOwner *owner, const ReadLimits *device);
void queues_detach(Cache *cache, ReadOwner *owner);
/* Puts the next piece of a slice that has its block in flight. */
void queues_issue(ReadOwner *owner, const SliceRef *ref, ReadClass class, uint64_t now, CacheRead *ret);
