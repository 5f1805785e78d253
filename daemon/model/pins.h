/* A model's pins. The users' sets say what is wanted, and the cache pins as much of their union as its
 * limit allows. A call that fails changes nothing.
 *
 * Sets are filed by fingerprint, and follow a file that is renamed, replaced, or copied and then deleted.
 * But two files that both exist, such as a model and its fine-tune, keep their own. So a set moves to a
 * model if it names the model's inode or path, or if its old file has gone. A worker looks the last up,
 * with stat(). */
#pragma once

#include "daemon/model/models.h"

/* Brings the cache and the charges in line with the sets. Returns the number of experts that did not fit. */
size_t pins_apply(ModelRecord *model);

/* `experts` is a bitmap with a bit for each of the model's. */
int pins_add(ModelRecord *model, User *user, const uint64_t *experts, bool replace, const char *path);
/* An administrator's request removes everyone's. `ret` counts what was removed. */
int pins_remove(ModelRecord *model, const User *user, bool admin, const uint64_t *experts, Wire__Done *ret);
/* Removes pins that apply to no model, and whose path, name or fingerprint is `name`. */
int pins_remove_absent(const User *user, bool admin, const char *name, Wire__Done *ret);

/* Call it whenever the model is opened. More sets may move to it until its `n_lookups` is 0. */
void pins_match(ModelRecord *model);
