/* Reads that no client is waiting for: pins, loads, warming from a profile, and preloading a model that fits.
 * They go through any client's files, so they pause while a model has none. */
#pragma once

#include "cache/cache.h"

/* Replaces the background with as many of these distinct experts as fit beside the pins, and returns how many
 * that is. SIZE_MAX when out of memory. */
size_t background_begin(Cache *cache, Model *model, BackgroundKind kind, const uint32_t *experts,
                        size_t n_experts);
/* After pins were added, or the model got a client. */
void background_fetch_pins(Model *model);
void background_cancel(Model *model);

/* Of pins and loads. */
uint64_t background_pending_bytes(const Model *model);
/* Whether any up to `least_pressing` has work left. */
bool background_wait(const Cache *cache, BackgroundKind least_pressing);

/* Like cache_next_read(). Warming and preloading evict only what no model in use has. */
bool background_next_read(Cache *cache, BackgroundKind least_pressing, CacheRead *ret);
