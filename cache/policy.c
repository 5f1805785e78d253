#include "cache/policy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/bitmap.h"
#include "base/macros.h"
#include "proto/batch_sizes.h"

#define RING (POLICY_HISTORY + 1)

/* These weights depend on how models route, not on the machine, so judge a change by the misses that
 * `expertctl simulate` counts. The figures here are means over the traces of tests/cache/test_policy.py, with
 * 1% to 50% of the experts resident. The optimum is flat: but for CARRIED_STRENGTH, halving or doubling any
 * one weight changes the misses by less than 0.3%. */

/* The slow average, and all that is not fed, fade at this pace. */
#define HALF_LIFE_TOKENS 24.0F
/* The fast average follows the last few tokens. Without it, there are 0.5% more misses. */
#define FAST_RATE 0.5F
#define FAST_SHARE 0.4F
/* One client's generation misses no more without this. It is what a prompt leaves to later tokens, and it
 * puts a prior on the scale of a client's chances. */
#define SLOW_SHARE 0.6F
/* Without votes, there are 5% more misses. */
#define VOTE_SHARE 4.0F
/* A past token's likeness is an average over the last layers. Taking one layer alone costs 1%. */
#define LIKENESS_RATE 0.1F
/* A voter hands this much of its strength to the token after it. Handing on none costs 1.4%, and all 5%. */
#define CARRIED_STRENGTH 0.5F
/* This keeps faint likenesses from deciding the vote, and the electorate from being 0. */
#define ABSTENTIONS 0.1F
/* This leaves even a certain expert at about 1e-4, below all but the rarest experts of a profile. */
#define DEMOTION_HALF_LIVES 13

/* This bounds the work of a vote, whatever a client sends. */
#define MOST_DECODE_EXPERTS 256
/* However long a batch is, half of what was known outlasts it. */
#define PROMPT_RATE_LIMIT 0.5F

/* Denormal arithmetic is many times slower. */
static float flushed(float value) {
    return value < 1e-20F ? 0 : value;
}

static size_t set_words(const Group *group) {
    return bitmap_words(group->n_experts);
}

/* The floor keeps long-idle slices in order among themselves, and keeps products normal. */
static float faded(double tokens) {
    return tokens > 40 * HALF_LIFE_TOKENS ? 1e-12F : exp2f(-(float)tokens / HALF_LIFE_TOKENS);
}

Policy *policy_new(const Layout *layout) {
    size_t n_groups = layout->n_groups, n_experts = layout->n_experts, words = 0;

    for (size_t g = 0; g < n_groups; g++)
        words += RING * set_words(&layout->groups[g]);

    Policy *policy = calloc(1, sizeof(*policy) + (2 * n_groups + words) * sizeof(uint64_t) +
                                   3 * n_experts * sizeof(float));
    if (!policy)
        return NULL;
    policy->groups = layout->groups;
    policy->n_groups = (uint32_t)n_groups;
    policy->position = policy->n_groups - 1;
    policy->aged_at = -1;
    policy->visits = (uint64_t *)(policy + 1);
    policy->history_at = policy->visits + n_groups;
    policy->history = policy->history_at + n_groups;
    policy->chance = (float *)(policy->history + words);
    policy->fast = policy->chance + n_experts;
    policy->slow = policy->fast + n_experts;
    for (size_t g = 1; g < n_groups; g++)
        policy->history_at[g] = policy->history_at[g - 1] + RING * set_words(&layout->groups[g - 1]);
    return policy;
}

/* The set that `group` chose `age` visits ago. */
static uint64_t *chosen(const Policy *policy, uint32_t group, uint64_t age) {
    return policy->history + policy->history_at[group] +
           (policy->visits[group] - 1 - age) % RING * set_words(&policy->groups[group]);
}

/* Adds each expert's votes to `votes` and returns the size of the electorate. */
static float hold_vote(Policy *policy, const Step *step, float *votes) {
    size_t words = set_words(&policy->groups[step->group]);
    float strength = 0, electorate = ABSTENTIONS;

    for (uint64_t age = MIN(POLICY_HISTORY, policy->visits[step->group] - 1); age > 0; age--) {
        const uint64_t *then = chosen(policy, step->group, age), *next = chosen(policy, step->group, age - 1);
        unsigned shared = 0;

        for (size_t i = 0; i < step->n_experts; i++)
            shared += bitmap_has(then, step->experts[i]);

        float likeness = policy->likeness[age];
        likeness += LIKENESS_RATE * ((float)shared / (float)step->n_experts - likeness);
        /* The floor changes no count. It keeps the sixth power normal. */
        policy->likeness[age] = likeness = likeness < 1e-3F ? 0 : likeness;

        /* Only close matches should count. The third power costs 1.6% more misses, and the twelfth 0.5%. */
        float cubed = likeness * likeness * likeness;
        strength = flushed(cubed * cubed + CARRIED_STRENGTH * strength);
        electorate += strength;
        for (size_t word = 0; word < words; word++)
            for (uint64_t bits = next[word]; bits;)
                votes[bitmap_pop(&bits, word)] += strength;
    }
    return electorate;
}

static float slow_rate(uint32_t n_tokens) {
    return 1 - exp2f(-(float)n_tokens / HALF_LIFE_TOKENS);
}

static void observe_decode(Policy *policy, const Step *step) {
    const Group *group = &policy->groups[step->group];
    float *chance = policy->chance + group->first_expert, *fast = policy->fast + group->first_expert,
          *slow = policy->slow + group->first_expert;

    policy->visits[step->group]++;
    uint64_t *set = chosen(policy, step->group, 0);
    memset(set, 0, set_words(group) * sizeof(*set));
    for (size_t i = 0; i < step->n_experts; i++)
        bitmap_add(set, step->experts[i]);

    memset(chance, 0, group->n_experts * sizeof(*chance));
    float per_vote = VOTE_SHARE / hold_vote(policy, step, chance), rate = slow_rate(1);
    for (uint32_t e = 0; e < group->n_experts; e++) {
        float used = bitmap_has(set, e);

        fast[e] = flushed(fast[e] + FAST_RATE * (used - fast[e]));
        slow[e] = flushed(slow[e] + rate * (used - slow[e]));
        chance[e] = FAST_SHARE * fast[e] + SLOW_SHARE * slow[e] + per_vote * chance[e];
    }
}

static void observe_prompt(Policy *policy, const Step *step) {
    const Group *group = &policy->groups[step->group];
    float *chance = policy->chance + group->first_expert, *fast = policy->fast + group->first_expert,
          *slow = policy->slow + group->first_expert;
    float rate = MIN(slow_rate(step->n_tokens), PROMPT_RATE_LIMIT);

    for (uint32_t e = 0; e < group->n_experts; e++)
        slow[e] = flushed(slow[e] * (1 - rate));
    for (size_t i = 0; i < step->n_experts; i++) {
        uint32_t uses = step->uses ? MIN(step->uses[i], step->n_tokens) : 1;

        slow[step->experts[i]] += rate * (float)uses / (float)step->n_tokens;
    }
    for (uint32_t e = 0; e < group->n_experts; e++)
        chance[e] = fast[e] = slow[e];
}

void policy_observe(Policy *policy, const Step *step, double now) {
    if (step->n_tokens <= MOST_PREDICTIVE_TOKENS && step->n_experts <= MOST_DECODE_EXPERTS)
        observe_decode(policy, step);
    else
        observe_prompt(policy, step);
    policy->position = step->group;
    policy->fed_at = now;
}

void policy_age(Policy *policy, double now) {
    policy->weight = faded(now - policy->fed_at);
    policy->aged_at = now;
}

Prior *prior_new(const Layout *layout) {
    Prior *prior =
        calloc(1, sizeof(*prior) + layout->n_groups * sizeof(double) + layout->n_experts * sizeof(float));

    if (!prior)
        return NULL;
    prior->groups = layout->groups;
    prior->fed_at = (double *)(prior + 1);
    prior->chance = (float *)(prior->fed_at + layout->n_groups);
    return prior;
}

float prior_chance(const Prior *prior, uint32_t group, uint32_t expert, double now) {
    return prior->chance[expert] == 0 ? 0 : prior->chance[expert] * faded(now - prior->fed_at[group]);
}

void prior_absorb(Prior *prior, uint32_t group, const Policy *departed, double now) {
    float kept = faded(now - prior->fed_at[group]), added = faded(now - departed->fed_at) * SLOW_SHARE;
    uint32_t first = prior->groups[group].first_expert;

    for (uint32_t e = first; e < first + prior->groups[group].n_experts; e++)
        prior->chance[e] = flushed(MIN(kept * prior->chance[e] + added * departed->slow[e], 1));
    prior->fed_at[group] = now;
}

void prior_demote(Prior *prior, size_t n_groups) {
    for (size_t group = 0; group < n_groups; group++)
        prior->fed_at[group] -= DEMOTION_HALF_LIVES * HALF_LIFE_TOKENS;
}

void prior_suggest(Prior *prior, uint32_t group, const float *shares, double now) {
    float kept = faded(now - prior->fed_at[group]);
    uint32_t first = prior->groups[group].first_expert;

    for (uint32_t e = first; e < first + prior->groups[group].n_experts; e++)
        prior->chance[e] = flushed(MAX(kept * prior->chance[e], SLOW_SHARE * shares[e]));
    prior->fed_at[group] = now;
}
