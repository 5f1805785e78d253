#include "daemon/model/model_state.h"

#include <stdlib.h>

#include "daemon/io/workers.h"

static ModelStateList states;

const ModelStateList *model_states(void) {
    return &states;
}

ModelState *model_state_get(const Fingerprint *fingerprint) {
    ModelState *state;

    LIST_FOREACH (state, &states, link)
        if (strcmp(state->fingerprint.text, fingerprint->text) == 0)
            return model_state_ref(state);
    state = calloc(1, sizeof(*state));
    if (!state)
        return NULL;
    state->fingerprint = *fingerprint;
    state->profile_charge.resource = RESOURCE_STATE;
    LIST_INSERT_HEAD(&states, state, link);
    return model_state_ref(state);
}

ModelState *model_state_ref(ModelState *state) {
    state->n_refs++;
    return state;
}

void model_state_unref(ModelState *state) {
    if (!state || --state->n_refs)
        return;
    workers_free(state->profile);
    state->profile = NULL;
    state->changed[STATE_PROFILE] = false;
    /* Pins whose removal could not be saved would come back with the next daemon, so it is tried again. */
    if (state->profile_charge.amount || !LIST_EMPTY(&state->pin_sets) || state->off_limits[STATE_PINS] ||
        state->changed[STATE_PINS])
        return;
    LIST_REMOVE(state, link);
    free(state);
}

PinSet *model_state_find_pins(const ModelState *state, uint64_t model, const User *user) {
    PinSet *set;

    LIST_FOREACH (set, &state->pin_sets, link)
        if (set->model == model && (!user || set->charge.user == user))
            return set;
    return NULL;
}
