#include "daemon/model/loading.h"

#include <errno.h>
#include <stdlib.h>

#include "base/bitmap.h"
#include "base/error.h"

/* Loaded experts count as if this share of tokens chose them, which puts them above all that lies idle. */
#define LOADED_SHARE 0.02F

Loading *loading_begin(ModelRecord *model) {
    size_t bitmap_size = bitmap_words(model->layout->n_experts) * sizeof(uint64_t);
    Loading *loading = malloc(sizeof(*loading) + bitmap_size);

    if (!loading)
        return NULL;
    *loading = (Loading){
        .model = model_begin_task(model),
        .state = model_state_ref(model->state),
        .pinned = memcpy(loading + 1, cache_model_pins(model->cached), bitmap_size),
        .room = cache_stats(model->models->cache).unpinned,
    };
    return loading;
}

static int allocate(Loading *loading, size_t n_listed) {
    LoadPlan *plan = &loading->plan;

    plan->experts = calloc(n_listed + 1, sizeof(uint32_t));
    plan->shares = plan->experts ? calloc(loading->model->layout->n_experts, sizeof(float)) : NULL;
    return plan->shares ? 0 : fail_no_memory();
}

/* Sets the plan's length to as many of its first `n` experts as fit. */
static void keep_what_fits(Loading *loading, size_t n) {
    LoadPlan *plan = &loading->plan;

    for (uint64_t taken = 0; plan->n_experts < n; plan->n_experts++) {
        uint32_t expert = plan->experts[plan->n_experts];
        const ExpertSize *size = &loading->model->layout->experts[expert];

        taken += bitmap_has(loading->pinned, expert) ? 0 : size->blocks;
        if (taken > loading->room)
            break;
        plan->bytes += size->bytes;
    }
}

int loading_plan_list(Loading *loading, const uint32_t *experts, size_t n_experts) {
    LoadPlan *plan = &loading->plan;
    int r = allocate(loading, n_experts);

    if (r < 0)
        return r;
    for (size_t i = 0; i < n_experts; i++)
        plan->experts[i] = experts[i];
    keep_what_fits(loading, n_experts);
    for (size_t i = 0; i < plan->n_experts; i++)
        plan->shares[experts[i]] = LOADED_SHARE;
    return 0;
}

static int compare_by_share(const void *left, const void *right, void *userdata) {
    const float *shares = userdata;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;

    return shares[a] != shares[b] ? (shares[a] < shares[b] ? 1 : -1) : (a > b) - (a < b);
}

int loading_plan_profile(Loading *loading) {
    const Profile *profile = loading->state->profile;
    LoadPlan *plan = &loading->plan;
    size_t n_used = 0;
    int r = allocate(loading, profile->n_experts);

    if (r < 0)
        return r;
    for (size_t g = 0; g < profile->n_groups; g++) {
        const Group *group = &profile->groups[g];
        uint64_t tokens = profile->tokens[g];

        for (uint32_t expert = group->first_expert; expert < group->first_expert + group->n_experts;
             expert++) {
            uint64_t uses = profile->hits[expert] + profile->misses[expert];

            if (uses) {
                plan->shares[expert] = (float)uses / (float)MAX(tokens, uses);
                plan->experts[n_used++] = expert;
            }
        }
    }
    qsort_r(plan->experts, n_used, sizeof(uint32_t), compare_by_share, plan->shares);
    keep_what_fits(loading, n_used);
    return 0;
}

void loading_end(Loading *loading, bool asked, Wire__Done *ret) {
    LoadPlan *plan = &loading->plan;

    if (ret) {
        ret->experts = plan->n_experts;
        ret->bytes = plan->bytes;
    }
    if (plan->n_experts) {
        cache_model_load(loading->model->cached, *plan, asked);
    } else {
        workers_free(plan->experts);
        workers_free(plan->shares);
    }
    model_state_unref(loading->state);
    model_end_task(loading->model);
    free(loading);
}
