/* Finds models in the daemon's statistics. */
#pragma once

#include <stdbool.h>

#include "proto/expertd.pb-c.h"

/* Returns NULL if the daemon holds no such model. */
const Wire__ModelStats *stats_find_model(const Wire__Stats *stats, uint64_t id);
/* Whether `wanted` is the name, or the id in decimal. */
bool model_is_called(const char *name, uint64_t id, const char *wanted);
/* `name` may also be an id. Fails with -ENOENT, or -ENOTUNIQ if several models match. */
int stats_find_named(const Wire__Stats *stats, const char *name, uint64_t *ret_id);

/* The daemon stores one name for all files with one fingerprint, so it may be that of another file. This
 * returns the name of the file that was pinned. */
const char *absent_pins_name(const Wire__AbsentPins *pins);
