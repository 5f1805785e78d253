#pragma once

#include "cache/objects.h"

/* Adds the owner to its device's queue. It returns false when out of memory. */
bool queues_attach(Cache *cache, ReadOwner *owner, const ReadLimits *device);
void queues_detach(Cache *cache, ReadOwner *owner);
void queues_issue(ReadOwner *owner, const SliceRef *ref, ReadClass class, uint64_t now, CacheRead *ret);
