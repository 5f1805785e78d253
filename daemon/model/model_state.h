/* What is remembered of a model from one daemon to the next: how it was used, and who pinned what.
 *
 * There is one ModelState for each fingerprint that is in use or has a file in the state directory. Pins are
 * always in memory. The profile is there only while the state has references. */
#pragma once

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
