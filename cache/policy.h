/* The eviction policy: one client's chance of choosing each expert at that layer's next visit.
 *
 * Three signals are mixed: a fast and a slow moving average of use, and votes. When the last few layers
 * routed as they did g tokens ago, whatever followed then gets a vote now. An expert's worth is its chance
 * divided by the number of layers until that visit, so a cyclic scan does not defeat it as it does LRU.
 *
 * Time is counted in tokens, of all clients together. A policy that is not fed fades. */
#pragma once

#include <stdbool.h>

#include "cache/catalog.h"

#define POLICY_HISTORY 256

typedef struct {
    const Group *groups; /* the model's */
    uint32_t n_groups, n_experts;
    uint32_t position; /* the group visited last */
    double fed_at;
    float weight; /* how much it has faded, as of policy_age() */

    float *chance, *fast, *slow; /* by expert */
    uint64_t *history;           /* by group, a ring of the sets chosen, as bitmaps */
    size_t *history_at;          /* by group, its ring's first word */
    uint64_t *visits;            /* by group */
    float likeness[POLICY_HISTORY + 1];
} Policy;

Policy *policy_new(const Group *groups, uint32_t n_groups);
void policy_free(Policy *policy);

void policy_observe(Policy *policy, const Step *step, double now);
void policy_age(Policy *policy, double now);
/* Adds what a departing client has learnt to its model's lasting policy. */
void policy_absorb(Policy *lasting, Policy *departing, double now);

/* For a lasting policy: raises each expert's chance to what one with that share of the tokens would have.
 */
void policy_suggest(Policy *lasting, const float *shares, double now);

static inline float policy_worth(const Policy *policy, uint32_t group, uint32_t expert) {
    uint32_t distance = group - policy->position + (group > policy->position ? 0 : policy->n_groups);

    return policy->weight * policy->chance[expert] / (float)distance;
}
