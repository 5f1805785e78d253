/* When the arena should get more memory, and the ranges that are on their way in or out.
 *
 * Below its budget the arena evicts nothing: a read that finds no hole waits for new memory. So that few have
 * to, memory is committed ahead of the reads. That takes a processor, so it keeps only a little ahead while
 * clients are reading. While they rest, it goes on until their models lack nothing. */
#pragma once

#include "cache/objects.h"

/* A prefetch takes no more of the arena than this, and neither does the request that it follows. */
uint64_t pages_for_prefetch(const Cache *cache);
/* Whether a device at full speed would soon fill the free memory. */
bool pages_are_running_out(const Cache *cache);
void pages_note_time(Cache *cache, uint64_t now);
MemoryNeed pages_need_ahead(const Cache *cache);

/* Queues the release of the whole pages of `hole` that lie between `start` and `end`: the last `most` bytes,
 * rounded up. Returns their block, or NULL if there are none. What lies before them is still `hole`. */
Block *pages_release(Cache *cache, Block *hole, uint64_t start, uint64_t end, uint64_t most);
/* Trims the arena if no model has a client. */
void pages_trim_if_unused(Cache *cache);
