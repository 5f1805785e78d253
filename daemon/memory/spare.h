/* Works out how much memory the machine can spare for the arena: what that has and all that is free, less
 * a headroom. The monitor's thread owns these objects. Nothing here reads a clock or a file.
 *
 * The kernel cannot drop the arena as it does page cache, so the headroom must last while the daemon notices
 * a program that is growing and releases pages. The spare memory falls at once, and rises only to what has
 * stayed free for a while. */
#pragma once

#include "base/memory.h"

/* Page cache counts as free, but a kernel that swaps would rather keep it. So for each byte that goes to
 * swap, many bytes of page cache are withheld from the arena for a while. There is one for each limit, which
 * starts zeroed. */
typedef struct {
    uint64_t withheld;
    uint64_t swapped; /* at the last look */
    uint64_t hold, ends_at;
} SwapGuard;

void swap_guard_update(SwapGuard *guard, const Memory *memory, uint64_t now);

/* One look at one limit. */
typedef struct {
    uint64_t committed; /* the arena's memory */
    uint64_t free, headroom;
} MemorySample;

/* `small_bytes` of the arena are in small pages. */
MemorySample memory_sample(const Memory *memory, uint64_t committed, uint64_t small_bytes, uint64_t withheld);
/* Whether the first leaves the arena less. */
bool memory_sample_is_tighter(const MemorySample *a, const MemorySample *b);

/* It starts zeroed. */
typedef struct {
    uint64_t bytes;
    uint64_t least_room, wait, rises_at; /* it rises if the room has not been less during the wait */
    uint64_t risen_at, cut_at;
    uint64_t room, sampled_at;
} SpareMemory;

void spare_update(SpareMemory *spare, const MemorySample *sample, uint64_t now);
/* How long the free memory is sure to last, within the limits of what is worth polling. */
uint64_t spare_interval(const SpareMemory *spare, const MemorySample *sample, unsigned n_processors);
