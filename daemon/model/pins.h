/* Pinning and unpinning. The users' sets say what is wanted, and the cache pins as much of their union as its
 * limit allows. A call that fails changes nothing. */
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
