/* Reads that no client is waiting for: pins, loads, warming from a profile, and preloading a model that fits.
 * A model has one job of each kind, which walks through a list of experts. Only pins and loads evict what a
 * running model uses. Jobs read through a client's files, so they pause while a model has none. */
#pragma once

#include "cache/objects.h"

/* Goes through the pins from the start. */
void background_fetch_pins(Model *model);
/* Replaces the job of that kind, and takes over `order`. */
void background_begin(Model *model, BackgroundKind kind, uint32_t *order, size_t n, uint64_t bytes);
void background_cancel(Model *model, BackgroundKind kind);
/* Preloading goes back to this expert, if it is past it. */
void background_preload_from(Model *model, uint32_t expert);
/* Has the parts of this step preloaded and warmed, if it is their first use. */
void background_note_use(Model *model, const Step *step);

bool background_is_pending(const Background *job);
/* Notes which reads have ended, and which models have nothing left to do. */
void background_work(Cache *cache);

/* The job's next slice that needs a read. It uses up `effort`, and returns NULL if that runs out first. */
SliceRef *background_next(Model *model, BackgroundKind kind, int *effort);
/* Finds room for that slice. If it returns false, the job waits or has been given up. */
bool background_place(Model *model, BackgroundKind kind, Slice *slice);
