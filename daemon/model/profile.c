#include "daemon/model/profile.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"

/* Counts are capped so that sums cannot overflow. */
#define LARGEST_COUNT ((uint64_t)1 << 48)

Profile *profile_new(const Layout *layout, const Fingerprint *fingerprint, const char *name) {
    size_t n_counts = 2 * (size_t)layout->n_experts + layout->n_groups;
    Profile *profile =
        calloc(1, sizeof(*profile) + n_counts * sizeof(uint64_t) + layout->n_groups * sizeof(Group));

    if (!profile)
        return NULL;
    profile->fingerprint = *fingerprint;
    text_copy_plain(profile->name, sizeof(profile->name), name);
    profile->n_groups = layout->n_groups;
    profile->n_experts = layout->n_experts;
    profile->hits = (_Atomic uint64_t *)(profile + 1);
    profile->misses = profile->hits + layout->n_experts;
    profile->tokens = profile->misses + layout->n_experts;
    profile->groups = memcpy(profile->hits + n_counts, layout->groups, layout->n_groups * sizeof(Group));
    return profile;
}

Wire__Profile *profile_describe(Profile *profile) {
    size_t n = profile->n_groups;
    Wire__Profile *message = malloc(sizeof(*message) + n * (sizeof(Wire__GroupProfile) + sizeof(void *)) +
                                    2 * profile->n_experts * sizeof(uint64_t));

    if (!message)
        return NULL;

    Wire__GroupProfile *groups = (Wire__GroupProfile *)(message + 1);
    uint64_t *hits = (uint64_t *)(groups + n), *misses = hits + profile->n_experts;
    wire__profile__init(message);
    message->fingerprint = profile->fingerprint.text;
    message->name = profile->name;
    message->n_groups = n;
    message->groups = (Wire__GroupProfile **)(misses + profile->n_experts);
    for (size_t e = 0; e < profile->n_experts; e++) {
        hits[e] = profile->hits[e];
        misses[e] = profile->misses[e];
    }
    for (size_t g = 0; g < n; g++) {
        wire__group_profile__init(message->groups[g] = &groups[g]);
        groups[g].layer = profile->groups[g].layer;
        groups[g].tokens = profile->tokens[g];
        groups[g].n_hits = groups[g].n_misses = profile->groups[g].n_experts;
        groups[g].hits = hits + profile->groups[g].first_expert;
        groups[g].misses = misses + profile->groups[g].first_expert;
    }
    return message;
}

static void set_count(_Atomic uint64_t *count, uint64_t n) {
    atomic_store_explicit(count, MIN(n, LARGEST_COUNT), memory_order_relaxed);
}

int profile_replace(Profile *profile, const Wire__Profile *message) {
    bool fits = message->n_groups == profile->n_groups &&
                strcmp(message->fingerprint, profile->fingerprint.text) == 0;

    for (size_t g = 0; fits && g < message->n_groups; g++)
        fits = message->groups[g]->n_hits == profile->groups[g].n_experts &&
               message->groups[g]->n_misses == profile->groups[g].n_experts;
    if (!fits)
        return fail(EBADMSG, "the profile is of another model, %s, not of %s", message->name, profile->name);

    for (size_t g = 0; g < message->n_groups; g++) {
        const Wire__GroupProfile *group = message->groups[g];

        set_count(&profile->tokens[g], group->tokens);
        for (size_t e = 0; e < group->n_hits; e++) {
            set_count(&profile->hits[profile->groups[g].first_expert + e], group->hits[e]);
            set_count(&profile->misses[profile->groups[g].first_expert + e], group->misses[e]);
        }
    }
    return 0;
}
