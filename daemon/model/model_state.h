/* What is remembered of a model from one daemon to the next: how it was used, and who pinned what.
 *
 * There is one ModelState for each fingerprint that is in use or has a file in the state directory. Pins
 * are always in memory. The profile is there only while the state has references. The event loop owns
 * them, and workers write the files, FINGERPRINT.profile and FINGERPRINT.pins.
 *
 * A damaged file is set aside, a file that cannot be read for another reason is left alone, and a line of the
 * log says which. */
#pragma once

#include <stdbool.h>

#include "daemon/model/pin_set.h"
#include "daemon/model/profile.h"

typedef enum { STATE_PROFILE, STATE_PINS, N_STATE_FILES } StateFile;

typedef struct ModelState {
    LIST_ENTRY(ModelState) link;
    Fingerprint fingerprint;
    char name[MAX_NAME_BYTES];
    size_t n_refs;
    Profile *profile;
    Charge profile_charge; /* for its file, to the user whose model first had one */
    PinSetList pin_sets;

    bool changed[N_STATE_FILES];
    bool off_limits[N_STATE_FILES]; /* the file could not be read, and must not be lost */
    bool saving, save_again;
    char save_error[320];
} ModelState;

typedef LIST_HEAD(, ModelState) ModelStateList;

const ModelStateList *model_states(void);
/* A reference to the state of that fingerprint, which is made if need be. NULL when out of memory. */
ModelState *model_state_get(const Fingerprint *fingerprint);
ModelState *model_state_ref(ModelState *state);
void model_state_unref(ModelState *state);

/* NULL if that user, or with a NULL `user` anyone, has no pins on the model with that id. */
PinSet *model_state_find_pins(const ModelState *state, uint64_t model, const User *user);

/* Reads all pins, charges each file to its user, and removes what a killed daemon left half written. It may
 * stall. */
void model_states_scan(void);
/* It is for workers. It returns false if there is a file that must not be overwritten. */
bool model_state_read_profile(Profile *profile);

/* Starts to write what has changed. */
void model_state_save(ModelState *state);
void model_states_save_changed(void);
bool model_states_are_saving(void);

/* Has a worker make the directory again if it has been deleted. All that is in memory is then saved there. */
void model_states_inspect_directory(void);
