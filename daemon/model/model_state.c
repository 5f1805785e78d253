#include "daemon/model/model_state.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/stored.h"

/* So that sums cannot overflow. */
#define LARGEST_COUNT ((uint64_t)1 << 48)

ModelState *model_state_new(const Catalog *catalog, const char *fingerprint, const char *name) {
    ModelState *state = calloc(1, sizeof(*state));

    if (!state)
        return NULL;
    text_copy_plain(state->fingerprint, sizeof(state->fingerprint), fingerprint);
    text_copy_plain(state->name, sizeof(state->name), name);
    state->n_groups = (uint32_t)catalog->n_groups;
    state->n_experts = groups_count_experts(catalog->groups, catalog->n_groups);
    state->groups = calloc(state->n_groups, sizeof(Group));
    state->hits = calloc(2 * (size_t)state->n_experts + state->n_groups, sizeof(uint64_t));
    if (!state->groups || !state->hits) {
        model_state_free(state);
        return NULL;
    }
    memcpy(state->groups, catalog->groups, state->n_groups * sizeof(Group));
    state->misses = state->hits + state->n_experts;
    state->tokens = state->misses + state->n_experts;
    return state;
}

void model_state_free(ModelState *state) {
    if (!state)
        return;
    for (PinSet *set = state->pin_sets, *next; set; set = next) {
        next = set->next;
        free(set->path);
        free(set);
    }
    free(state->groups);
    free(state->hits);
    free(state);
}

Wire__Profile *model_state_profile(ModelState *state) {
    size_t n = state->n_groups;
    Wire__Profile *profile = malloc(sizeof(*profile) + n * (sizeof(Wire__GroupProfile) + sizeof(void *)));

    if (!profile)
        return NULL;

    Wire__GroupProfile *groups = (Wire__GroupProfile *)(profile + 1);
    wire__profile__init(profile);
    profile->fingerprint = state->fingerprint;
    profile->name = state->name;
    profile->n_groups = n;
    profile->groups = (Wire__GroupProfile **)(groups + n);
    for (size_t g = 0; g < n; g++) {
        wire__group_profile__init(profile->groups[g] = &groups[g]);
        groups[g].layer = state->groups[g].layer;
        groups[g].tokens = state->tokens[g];
        groups[g].n_hits = groups[g].n_misses = state->groups[g].n_experts;
        groups[g].hits = state->hits + state->groups[g].first_expert;
        groups[g].misses = state->misses + state->groups[g].first_expert;
    }
    return profile;
}

int model_state_put_profile(ModelState *state, const Wire__Profile *profile) {
    bool fits = profile->n_groups == state->n_groups && strcmp(profile->fingerprint, state->fingerprint) == 0;

    for (size_t g = 0; fits && g < profile->n_groups; g++)
        fits = profile->groups[g]->n_hits == state->groups[g].n_experts &&
               profile->groups[g]->n_misses == state->groups[g].n_experts;
    if (!fits)
        return fail(EBADMSG, "the profile is of another model, %s, not of %s", profile->name, state->name);

    for (size_t g = 0; g < profile->n_groups; g++) {
        const Wire__GroupProfile *group = profile->groups[g];

        state->tokens[g] = MIN(group->tokens, LARGEST_COUNT);
        for (size_t e = 0; e < group->n_hits; e++) {
            state->hits[state->groups[g].first_expert + e] = MIN(group->hits[e], LARGEST_COUNT);
            state->misses[state->groups[g].first_expert + e] = MIN(group->misses[e], LARGEST_COUNT);
        }
    }
    return 0;
}

PinSet *model_state_pin_set(ModelState *state, uid_t uid) {
    PinSet **place = &state->pin_sets;

    while (*place && (*place)->uid != uid)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof(PinSet) + state->n_experts * sizeof(bool))))
        (*place)->uid = uid;
    return *place;
}

bool model_state_pins(const ModelState *state, uint32_t expert) {
    for (const PinSet *set = state->pin_sets; set; set = set->next)
        if (set->pinned[expert])
            return true;
    return false;
}

static Wire__UserPins *describe_pin_set(const ModelState *state, const PinSet *set) {
    Wire__UserPins *user = malloc(sizeof(*user) + state->n_experts * sizeof(uint32_t));

    if (!user)
        return NULL;
    wire__user_pins__init(user);
    user->uid = set->uid;
    user->path = set->path ? set->path : user->path;
    user->experts = (uint32_t *)(user + 1);
    for (uint32_t expert = 0; expert < state->n_experts; expert++)
        if (set->pinned[expert])
            user->experts[user->n_experts++] = expert;
    return user;
}

void *model_state_pack_pins(const ModelState *state, size_t *ret_size) {
    Wire__Pins pins = WIRE__PINS__INIT;
    size_t n_sets = 1; /* a spare, since calloc(0) may return NULL */

    for (const PinSet *set = state->pin_sets; set; set = set->next)
        n_sets++;
    pins.fingerprint = (char *)state->fingerprint;
    pins.name = (char *)state->name;
    pins.users = calloc(n_sets, sizeof(void *));

    bool complete = pins.users;
    for (const PinSet *set = state->pin_sets; complete && set; set = set->next) {
        Wire__UserPins *user = describe_pin_set(state, set);

        complete = user;
        if (user && user->n_experts)
            pins.users[pins.n_users++] = user;
        else
            free(user);
    }

    void *bytes = complete ? stored_pack(&stored_pins, &pins.base, ret_size) : NULL;
    while (pins.n_users)
        free(pins.users[--pins.n_users]);
    free(pins.users);
    return bytes;
}

int model_state_put_pins(ModelState *state, const Wire__Pins *pins) {
    bool fits = strcmp(pins->fingerprint, state->fingerprint) == 0;

    for (size_t u = 0; u < pins->n_users; u++)
        for (size_t i = 0; i < pins->users[u]->n_experts; i++)
            fits &= pins->users[u]->experts[i] < state->n_experts;
    if (!fits)
        return fail(EBADMSG, "the pins are of another model, %s, not of %s", pins->name, state->name);

    for (size_t u = 0; u < pins->n_users; u++) {
        const Wire__UserPins *user = pins->users[u];
        PinSet *set = model_state_pin_set(state, user->uid);

        if (!set || (!set->path && !(set->path = strdup(user->path))))
            return fail_no_memory();
        for (size_t i = 0; i < user->n_experts; i++)
            set->pinned[user->experts[i]] = true;
    }
    return 0;
}
