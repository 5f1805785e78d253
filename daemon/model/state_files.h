/* Keeps states in the state directory, as FINGERPRINT.profile and FINGERPRINT.pins. There is one ModelState
 * for each fingerprint in use, and it lasts until its changes are on disk. */
#pragma once

#include "daemon/model/model_state.h"

/* Before any other call. With "", nothing is kept. */
void model_states_keep_in(const char *directory);

/* On a worker, for a new state. A damaged file is set aside, and a line says so. */
void model_state_load(ModelState *state);

/* Takes a loaded state, and returns a reference to the one in use for its fingerprint. */
ModelState *model_state_adopt(ModelState *loaded);
void model_state_unref(ModelState *state);

/* Starts to write what has changed. */
void model_state_save(ModelState *state);
void model_states_save_all(void);
