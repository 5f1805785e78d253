/* Decides when the arena gets more memory, and where.
 *
 * Until it has all the memory of its size the arena evicts nothing: a read that finds no hole waits for
 * new memory. Getting that from the kernel can take longer than the read, so it is committed ahead. That
 * takes a processor, so it keeps only a little ahead while clients are reading. While they rest, it goes
 * on until their models lack nothing, and so a server gets its memory while it waits for its first request.
 *
 * A first prompt could do without new memory, by evicting the slices that it has finished with. But
 * generation must then get the memory and read them again, which was measured to cost more than the prompt
 * saves. */
#pragma once

#include "cache/objects.h"

/* Whether a device at full speed would soon fill the free memory. */
bool growth_is_behind(const Cache *cache);
void growth_note_time(Cache *cache, uint64_t now);
MemoryNeed growth_need_ahead(const Cache *cache);
