#include "cache/policy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

#define RING (POLICY_HISTORY + 1)
#define HALF_LIFE_TOKENS 24.0F
#define FAST_RATE 0.5F
#define FAST_SHARE 0.4F
#define SLOW_SHARE 0.6F
#define VOTE_SHARE 4.0F
#define LIKENESS_RATE 0.1F
#define ABSTENTIONS 0.1F /* keeps faint likenesses from deciding the vote */

/* Larger batches are prompts. They touch most experts, so only how often each was chosen tells anything. */
#define LARGEST_DECODE_BATCH 8
#define PROMPT_RATE_LIMIT 0.5F

/* Denormal arithmetic is many times slower. */
static float flushed(float value) {
    return value < 1e-20F ? 0 : value;
}

static size_t set_words(const Group *group) {
    return (group->n_experts + 63) / 64;
}

Policy *policy_new(const Group *groups, uint32_t n_groups) {
    Policy *f = calloc(1, sizeof(*f));
    size_t words = 0;

    if (!f)
        return NULL;
    f->groups = groups;
    f->n_groups = n_groups;
    f->n_experts = groups_count_experts(groups, n_groups);
    f->position = n_groups - 1;
    f->chance = calloc(f->n_experts, 3 * sizeof(float));
    f->visits = calloc(n_groups, sizeof(uint64_t));
    f->history_at = calloc(n_groups, sizeof(size_t));
    for (uint32_t g = 0; f->history_at && g < n_groups; g++) {
        f->history_at[g] = words;
        words += RING * set_words(&groups[g]);
    }
    f->history = words ? calloc(words, sizeof(uint64_t)) : NULL;
    if (!f->chance || !f->visits || !f->history) {
        policy_free(f);
        return NULL;
    }
    f->fast = f->chance + f->n_experts;
    f->slow = f->fast + f->n_experts;
    return f;
}

void policy_free(Policy *f) {
    if (!f)
        return;
    free(f->chance);
    free(f->visits);
    free(f->history_at);
    free(f->history);
    free(f);
}

/* The set that `group` chose `age` visits ago. */
static uint64_t *chosen(const Policy *f, uint32_t group, uint64_t age) {
    return f->history + f->history_at[group] +
           (f->visits[group] - 1 - age) % RING * set_words(&f->groups[group]);
}

static bool set_has(const uint64_t *set, uint32_t expert) {
    return set[expert / 64] >> (expert % 64) & 1;
}

/* Adds each expert's votes to `votes` and returns the size of the electorate. */
static float hold_vote(Policy *f, const Step *step, float *votes) {
    size_t words = set_words(&f->groups[step->group]);
    float strength = 0, electorate = ABSTENTIONS;

    for (uint64_t age = MIN(POLICY_HISTORY, f->visits[step->group] - 1); age > 0; age--) {
        const uint64_t *then = chosen(f, step->group, age), *next = chosen(f, step->group, age - 1);
        unsigned shared = 0;

        for (size_t i = 0; i < step->n_experts; i++)
            shared += set_has(then, step->experts[i]);

        float likeness = f->likeness[age];
        likeness += LIKENESS_RATE * ((float)shared / (float)step->n_experts - likeness);
        f->likeness[age] = likeness = likeness < 1e-3F ? 0 : likeness;

        float cubed = likeness * likeness * likeness;
        strength = flushed(cubed * cubed + 0.5F * strength);
        electorate += strength;
        for (size_t word = 0; word < words; word++)
            for (uint64_t bits = next[word]; bits; bits &= bits - 1)
                votes[word * 64 + (size_t)__builtin_ctzll(bits)] += strength;
    }
    return electorate;
}

static float slow_rate(uint32_t n_tokens) {
    return 1 - exp2f(-(float)n_tokens / HALF_LIFE_TOKENS);
}

static void observe_decode(Policy *f, const Step *step) {
    const Group *group = &f->groups[step->group];
    float *chance = f->chance + group->first_expert, *fast = f->fast + group->first_expert,
          *slow = f->slow + group->first_expert;

    f->visits[step->group]++;
    uint64_t *set = chosen(f, step->group, 0);
    memset(set, 0, set_words(group) * sizeof(*set));
    for (size_t i = 0; i < step->n_experts; i++)
        set[step->experts[i] / 64] |= (uint64_t)1 << (step->experts[i] % 64);

    memset(chance, 0, group->n_experts * sizeof(*chance));
    float per_vote = VOTE_SHARE / hold_vote(f, step, chance), rate = slow_rate(1);
    for (uint32_t e = 0; e < group->n_experts; e++) {
        float used = set_has(set, e);

        fast[e] = flushed(fast[e] + FAST_RATE * (used - fast[e]));
        slow[e] = flushed(slow[e] + rate * (used - slow[e]));
        chance[e] = FAST_SHARE * fast[e] + SLOW_SHARE * slow[e] + per_vote * chance[e];
    }
}

static void observe_prompt(Policy *f, const Step *step) {
    const Group *group = &f->groups[step->group];
    float *chance = f->chance + group->first_expert, *fast = f->fast + group->first_expert,
          *slow = f->slow + group->first_expert;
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

void policy_observe(Policy *f, const Step *step, double now) {
    if (step->n_tokens <= LARGEST_DECODE_BATCH)
        observe_decode(f, step);
    else
        observe_prompt(f, step);
    f->position = step->group;
    f->fed_at = now;
}

void policy_age(Policy *f, double now) {
    float weight = exp2f((float)(f->fed_at - now) / HALF_LIFE_TOKENS);

    /* The floor keeps long-idle slices in order among themselves, and products normal. */
    f->weight = MAX(weight, 1e-12F);
}

void policy_absorb(Policy *lasting, Policy *departing, double now) {
    policy_age(lasting, now);
    policy_age(departing, now);
    for (uint32_t e = 0; e < lasting->n_experts; e++) {
        float chance =
            lasting->weight * lasting->chance[e] + departing->weight * SLOW_SHARE * departing->slow[e];

        lasting->chance[e] = flushed(MIN(chance, 1));
    }
    lasting->fed_at = now;
}

void policy_suggest(Policy *lasting, const float *shares, double now) {
    policy_age(lasting, now);
    for (uint32_t e = 0; e < lasting->n_experts; e++)
        lasting->chance[e] = flushed(fmaxf(lasting->weight * lasting->chance[e], SLOW_SHARE * shares[e]));
    lasting->fed_at = now;
}
