/* Keeps ModelStates in the state directory, as FINGERPRINT.profile and FINGERPRINT.pins. A damaged file is
 * set aside, a file that cannot be read for another reason is left alone, and a line of the log says which.
 */
#pragma once

#include "daemon/model/model_state.h"

/* Reads all pins, charges each file to its user, and removes what a killed daemon left half written. It may
 * stall, and is called before the event loop starts. */
void state_files_scan(void);
/* It is for workers. It returns false if there is a file that must not be overwritten. */
bool state_files_read_profile(Profile *profile);

/* Starts to write what has changed. */
void model_state_save(ModelState *state);
void model_states_save_changed(void);
bool model_states_are_saving(void);

/* Has a worker make the directory again if it has been deleted. All that is in memory is then saved there. */
void state_files_inspect(void);
