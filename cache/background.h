/* Reads that no client is waiting for: pins, loads, warming from a profile, and preloading a model that fits.
 * They go through any tenant's files, so they pause while a model has none. */
#pragma once

#include "cache/cache.h"

/* Replaces the errand with as many of these distinct experts as fit beside the pins, and returns how many
 * that is. SIZE_MAX when out of memory. */
size_t errand_begin(Cache *cache, Model *model, ErrandKind kind, const uint32_t *experts, size_t n_experts);
/* After pins were added, or the model got a tenant. */
void errand_fetch_pins(Model *model);
void errands_cancel(Model *model);

/* Of pins and loads. */
uint64_t errands_pending_bytes(const Model *model);
/* Whether any up to `least_pressing` has work left. */
bool errands_wait(const Cache *cache, ErrandKind least_pressing);

/* Like cache_next_read(). Warming and preloading evict only what no model in use has. */
bool errands_next_read(Cache *cache, ErrandKind least_pressing, CacheRead *ret);
