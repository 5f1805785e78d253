/* The eviction policy: one client's chance of choosing each expert at that layer's next visit.
 *
 * Three signals are mixed: a fast and a slow moving average of use, and votes. When the last few layers
 * routed as they did g tokens ago, whatever followed then gets a vote now. An expert's worth is its chance
 * divided by the number of layers until that visit, so a cyclic scan does not defeat it as it does LRU.
 *
 * Each client owns a policy, and a slice's worth is the sum over all. Time is counted in tokens, of all
 * clients together, and a policy that is not fed fades. A batch of a prompt counts as one token and only
 * nudges the slow average, so it does not flush the experts that generation needs. */
#pragma once

#include "cache/cache.h"

/* The tokens that vote. Each decision passes over them all, and each takes a bit for every expert. Half as
 * many give 0.3% more misses. */
#define POLICY_HISTORY 256

typedef struct {
    const Group *groups; /* the model's */
    uint32_t n_groups;
    uint32_t position; /* the group visited last */
    double fed_at;     /* 0 until it has seen a decision */
    double aged_at;
    float weight; /* how much it had faded at `aged_at` */

    float *chance, *fast, *slow; /* by expert */
    uint64_t *history;           /* by group, a ring of the sets chosen, as bitmaps */
    uint64_t *history_at;        /* by group, its ring's first word */
    uint64_t *visits;            /* by group */
    float likeness[POLICY_HISTORY + 1];
} Policy;

/* It is one allocation, for free(). NULL when out of memory. */
Policy *policy_new(const Layout *layout);
void policy_observe(Policy *policy, const Step *step, double now);
void policy_age(Policy *policy, double now);

static inline float policy_chance(Policy *policy, uint32_t expert, double now) {
    if (policy->aged_at != now)
        policy_age(policy, now);
    return policy->weight * policy->chance[expert];
}

static inline float policy_worth(Policy *policy, uint32_t group, uint32_t expert, double now) {
    uint32_t distance = group - policy->position + (group > policy->position ? 0 : policy->n_groups);

    return policy_chance(policy, expert, now) / (float)distance;
}

/* A model's chances apart from its present clients: from those that have left, its profile and `load`.
 * It fades too. It is fed a group at a time, so that no call is long. */
typedef struct {
    const Group *groups;
    float *chance;  /* by expert */
    double *fed_at; /* by group */
} Prior;

/* It is one allocation, for free(). NULL when out of memory. */
Prior *prior_new(const Layout *layout);
float prior_chance(const Prior *prior, uint32_t group, uint32_t expert, double now);
/* Adds what a client had learnt. */
void prior_absorb(Prior *prior, uint32_t group, const Policy *departed, double now);
/* Raises each expert's chance to what one with that share of the tokens would have. */
void prior_suggest(Prior *prior, uint32_t group, const float *shares, double now);

/* Ages it, so that what is suggested next outranks what it knows. */
void prior_demote(Prior *prior, size_t n_groups);

/* The next client will start from the first group. */
static inline float prior_worth(const Prior *prior, uint32_t group, uint32_t expert, double now) {
    return prior_chance(prior, group, expert, now) / (float)(group + 1);
}
