#include "daemon/model/model_state.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/stored.h"

/* So that sums cannot overflow. */
#define LARGEST_COUNT ((uint64_t)1 << 48)

Dossier *dossier_new(const Catalog *catalog, const char *fingerprint, const char *name) {
    Dossier *dossier = calloc(1, sizeof(*dossier));

    if (!dossier)
        return NULL;
    text_copy_plain(dossier->fingerprint, sizeof(dossier->fingerprint), fingerprint);
    text_copy_plain(dossier->name, sizeof(dossier->name), name);
    dossier->n_groups = (uint32_t)catalog->n_groups;
    dossier->n_experts = groups_count_experts(catalog->groups, catalog->n_groups);
    dossier->groups = calloc(dossier->n_groups, sizeof(Group));
    dossier->hits = calloc(2 * (size_t)dossier->n_experts + dossier->n_groups, sizeof(uint64_t));
    if (!dossier->groups || !dossier->hits) {
        dossier_free(dossier);
        return NULL;
    }
    memcpy(dossier->groups, catalog->groups, dossier->n_groups * sizeof(Group));
    dossier->misses = dossier->hits + dossier->n_experts;
    dossier->tokens = dossier->misses + dossier->n_experts;
    return dossier;
}

void dossier_free(Dossier *dossier) {
    if (!dossier)
        return;
    for (PinSet *set = dossier->pin_sets, *next; set; set = next) {
        next = set->next;
        free(set->path);
        free(set);
    }
    free(dossier->groups);
    free(dossier->hits);
    free(dossier);
}

Wire__Profile *dossier_profile(Dossier *dossier) {
    size_t n = dossier->n_groups;
    Wire__Profile *profile = malloc(sizeof(*profile) + n * (sizeof(Wire__GroupProfile) + sizeof(void *)));

    if (!profile)
        return NULL;

    Wire__GroupProfile *groups = (Wire__GroupProfile *)(profile + 1);
    wire__profile__init(profile);
    profile->fingerprint = dossier->fingerprint;
    profile->name = dossier->name;
    profile->n_groups = n;
    profile->groups = (Wire__GroupProfile **)(groups + n);
    for (size_t g = 0; g < n; g++) {
        wire__group_profile__init(profile->groups[g] = &groups[g]);
        groups[g].layer = dossier->groups[g].layer;
        groups[g].tokens = dossier->tokens[g];
        groups[g].n_hits = groups[g].n_misses = dossier->groups[g].n_experts;
        groups[g].hits = dossier->hits + dossier->groups[g].first_expert;
        groups[g].misses = dossier->misses + dossier->groups[g].first_expert;
    }
    return profile;
}

int dossier_put_profile(Dossier *dossier, const Wire__Profile *profile) {
    bool fits =
        profile->n_groups == dossier->n_groups && strcmp(profile->fingerprint, dossier->fingerprint) == 0;

    for (size_t g = 0; fits && g < profile->n_groups; g++)
        fits = profile->groups[g]->n_hits == dossier->groups[g].n_experts &&
               profile->groups[g]->n_misses == dossier->groups[g].n_experts;
    if (!fits)
        return fail(EBADMSG, "the profile is of another model, %s, not of %s", profile->name, dossier->name);

    for (size_t g = 0; g < profile->n_groups; g++) {
        const Wire__GroupProfile *group = profile->groups[g];

        dossier->tokens[g] = MIN(group->tokens, LARGEST_COUNT);
        for (size_t e = 0; e < group->n_hits; e++) {
            dossier->hits[dossier->groups[g].first_expert + e] = MIN(group->hits[e], LARGEST_COUNT);
            dossier->misses[dossier->groups[g].first_expert + e] = MIN(group->misses[e], LARGEST_COUNT);
        }
    }
    return 0;
}

PinSet *dossier_pin_set(Dossier *dossier, uid_t uid) {
    PinSet **place = &dossier->pin_sets;

    while (*place && (*place)->uid != uid)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof(PinSet) + dossier->n_experts * sizeof(bool))))
        (*place)->uid = uid;
    return *place;
}

bool dossier_pins(const Dossier *dossier, uint32_t expert) {
    for (const PinSet *set = dossier->pin_sets; set; set = set->next)
        if (set->pinned[expert])
            return true;
    return false;
}

static Wire__UserPins *describe_pin_set(const Dossier *dossier, const PinSet *set) {
    Wire__UserPins *user = malloc(sizeof(*user) + dossier->n_experts * sizeof(uint32_t));

    if (!user)
        return NULL;
    wire__user_pins__init(user);
    user->uid = set->uid;
    user->path = set->path ? set->path : user->path;
    user->experts = (uint32_t *)(user + 1);
    for (uint32_t expert = 0; expert < dossier->n_experts; expert++)
        if (set->pinned[expert])
            user->experts[user->n_experts++] = expert;
    return user;
}

void *dossier_pack_pins(const Dossier *dossier, size_t *ret_size) {
    Wire__Pins pins = WIRE__PINS__INIT;
    size_t n_sets = 1; /* a spare, since calloc(0) may return NULL */

    for (const PinSet *set = dossier->pin_sets; set; set = set->next)
        n_sets++;
    pins.fingerprint = (char *)dossier->fingerprint;
    pins.name = (char *)dossier->name;
    pins.users = calloc(n_sets, sizeof(void *));

    bool complete = pins.users;
    for (const PinSet *set = dossier->pin_sets; complete && set; set = set->next) {
        Wire__UserPins *user = describe_pin_set(dossier, set);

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

int dossier_put_pins(Dossier *dossier, const Wire__Pins *pins) {
    bool fits = strcmp(pins->fingerprint, dossier->fingerprint) == 0;

    for (size_t u = 0; u < pins->n_users; u++)
        for (size_t i = 0; i < pins->users[u]->n_experts; i++)
            fits &= pins->users[u]->experts[i] < dossier->n_experts;
    if (!fits)
        return fail(EBADMSG, "the pins are of another model, %s, not of %s", pins->name, dossier->name);

    for (size_t u = 0; u < pins->n_users; u++) {
        const Wire__UserPins *user = pins->users[u];
        PinSet *set = dossier_pin_set(dossier, user->uid);

        if (!set || (!set->path && !(set->path = strdup(user->path))))
            return fail_no_memory();
        for (size_t i = 0; i < user->n_experts; i++)
            set->pinned[user->experts[i]] = true;
    }
    return 0;
}
