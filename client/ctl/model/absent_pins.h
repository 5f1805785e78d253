/* Pins that the daemon has stored for a model that it does not hold, perhaps because the file is gone. Such a
 * model has no id, so its pins are found by the path that was pinned, its name or its fingerprint. */
#pragma once

#include "client/ctl/remote/remote.h"

/* Finds the entry that the user means by `model`, or sets `ret` to NULL. A path takes precedence over a name.
 * Fails with -ENOTUNIQ if a name or fingerprint fits several files. */
int absent_pins_find(const Wire__Stats *stats, const char *model, const Wire__AbsentPins **ret);

/* Removes the caller's pins on that file, or everyone's for an administrator. `ret` gets a Done. */
int absent_pins_remove(Remote *remote, const Wire__AbsentPins *pins, Wire__ToClient **ret);
