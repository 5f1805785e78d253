/* When the arena should get more memory, and the ranges that are on their way in or out.
 *
 * Below its budget the arena evicts nothing: a read that finds no hole waits for new memory. So that few have
 * to, memory is committed ahead of the reads. That takes a processor, so it keeps only a little ahead while
 * clients are reading. While they rest, it goes on until their models lack nothing. */
#pragma once

#include "cache/objects.h"

/* Whether a device at full speed would soon fill the free memory. */
bool growth_is_behind(const Cache *cache);
void growth_note_time(Cache *cache, uint64_t now);
MemoryNeed growth_need_ahead(const Cache *cache);
