/* When the arena should get more memory, and the ranges that are on their way in or out.
 *
 * New memory can cost more than the read that fills it, above all in a virtual machine. So only a small arena
 * makes a client wait for it. A larger one evicts as if it were full, and grows in the background: ahead of
 * the reads if a processor is idle, and otherwise for a share of the time that it has spent reading slices
 * again. */
#pragma once

#include "cache/objects.h"

/* Whether a read that finds no hole should wait for the arena to grow, rather than evict. */
bool pages_are_worth_waiting_for(const Cache *cache);
/* A prefetch takes no more of the arena than this, and neither does the request that it follows. */
uint64_t pages_for_prefetch(const Cache *cache);
/* Whether a device at full speed would soon fill the free memory. */
bool pages_are_running_out(const Cache *cache);
/* Notes that a slice has been placed for a client. */
void pages_note_read(Cache *cache, const Slice *slice, const ReadLimits *device);
MemoryNeed pages_need_ahead(const Cache *cache);

/* Queues the release of the whole pages of `hole` that lie between `start` and `end`: the last `most` bytes,
 * rounded up. Returns their block, or NULL if there are none. What lies before them is still `hole`. */
Block *pages_release(Cache *cache, Block *hole, uint64_t start, uint64_t end, uint64_t most);
/* Trims the arena if no model has a client. */
void pages_trim_if_unused(Cache *cache);
