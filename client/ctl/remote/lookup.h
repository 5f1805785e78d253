/* Finds models in the daemon's statistics. */
#pragma once

#include "proto/expertd.pb-c.h"

/* Returns NULL if the daemon holds no such model. */
const Wire__ModelStats *stats_find_model(const Wire__Stats *stats, uint64_t id);
/* `name` may also be an id in decimal. Fails with -ENOENT, or -ENOTUNIQ if several models match. */
int stats_find_named(const Wire__Stats *stats, const char *name, uint64_t *ret_id);

/* The daemon stores one name for all files with one fingerprint, so it may be that of another file. This
 * returns the name of the file that was pinned. */
const char *absent_pins_name(const Wire__AbsentPins *pins);
