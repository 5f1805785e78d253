/* Pins, by user. A state holds what is wanted; the cache pins as much of that as its limit allows. */
#pragma once

#include "daemon/model/models.h"

/* Brings the cache in line with the state. Returns the number of experts that did not fit. */
size_t pins_apply(Cache *cache, Model *model);

/* These change nothing if they fail. `message` has been checked. */
int pins_add(Cache *cache, Model *model, uid_t uid, const Wire__Pin *message, Wire__Done *ret);
int pins_remove(Cache *cache, Model *model, uid_t uid, bool admin, const Wire__Pin *message, Wire__Done *ret);

/* Of slices that are in the arena. */
uint64_t pins_resident_bytes(const Model *model);
bool pins_any(const Model *model);
