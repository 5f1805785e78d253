#include "client/mx/router.h"

#include <errno.h>

#include "base/error.h"
#include "client/routing/scores.h"

/* A chunk's tokens stay in the cache while its rows go past. */
#define CHUNK_TOKENS 8
#define CHUNK_ROWS 32
/* DeepSeek adds this to the sum of the weights, which may be zero. */
#define LEAST_SUM 1e-20F

static int find_numbers(const CheckpointLayer *layer, TensorRole role, TensorShape shape, Numbers *ret) {
    const TensorPlace *place = &layer->by_role[role];

    return place->tensor ? numbers_expect(place->file, place->tensor->name, &shape, ret) : 0;
}

static int check_config(const expertd_mx_checkpoint *checkpoint, const CheckpointLayer *layer) {
    const BlockConfig *config = &checkpoint->config;
    const char *path = checkpoint->config_path;
    uint32_t n_experts = layer->routed.n_experts,
             n_eligible = n_experts / config->n_groups * config->n_groups_kept;

    if (config->n_experts != n_experts)
        return fail(EINVAL, "%s says %u experts, but layer %u has %u", path, config->n_experts, layer->number,
                    n_experts);
    if (n_experts % config->n_groups)
        return fail(EINVAL, "%s: n_group is %u, which does not divide %u experts", path, config->n_groups,
                    n_experts);
    if (config->top_k > n_eligible)
        return fail(EINVAL, "%s: num_experts_per_tok is %u, but there are only %u to choose from", path,
                    config->top_k, n_eligible);
    if (!layer->by_role[ROLE_ROUTER].tensor)
        return fail(ENOENT, "%s has no router in layer %u, such as model.layers.%u.mlp.gate.weight",
                    checkpoint->name, layer->number, layer->number);
    return 0;
}

static int check_presence(const expertd_mx_checkpoint *checkpoint, const CheckpointLayer *layer,
                          bool is_present, bool is_wanted, const char *what, const char *name) {
    if (is_present == is_wanted)
        return 0;
    return fail(is_wanted ? ENOENT : ENOTSUP,
                is_wanted ? "%s asks for %s, as a %s, but layer %u has no %s"
                          : "%s does not allow for %s in a %s, but layer %u has %s",
                checkpoint->config_path, what, checkpoint->config.architecture->type, layer->number, name);
}

/* A tensor too many or too few shows that the block is not what its type says. */
static int check_tensors(const expertd_mx_checkpoint *checkpoint, const CheckpointLayer *layer) {
    const BlockConfig *config = &checkpoint->config;
    unsigned traits = config->architecture->traits;
    bool has_shared = layer->shared.n_experts || layer->by_role[ROLE_SHARED].tensor;
    int r = check_presence(checkpoint, layer, layer->by_role[ROLE_BIAS].tensor, traits & HAS_SIGMOID,
                           "a correction bias", "gate.e_score_correction_bias");

    if (r == 0)
        r = check_presence(checkpoint, layer, has_shared, has_shared ? config->may_share : config->must_share,
                           "a shared expert", "shared_experts");
    if (r == 0)
        r = check_presence(checkpoint, layer, layer->by_role[ROLE_SHARED_GATE].tensor,
                           has_shared && (traits & GATES_SHARED), "a gate for the shared expert",
                           "shared_expert_gate.weight");
    return r;
}

int router_prepare(const expertd_mx_checkpoint *checkpoint, const CheckpointLayer *layer, MxRouter *ret) {
    const BlockConfig *config = &checkpoint->config;
    const TensorPlace *unknown = &layer->by_role[ROLE_UNKNOWN];
    size_t hidden = checkpoint->hidden, n_experts = layer->routed.n_experts;

    *ret = (MxRouter){config, hidden, layer->routed.n_experts, n_experts ? config->top_k : 0};
    if (checkpoint->config_result < 0)
        return fail(-checkpoint->config_result, "%s", checkpoint->config_fault);
    /* The result would be wrong without a word. */
    if (unknown->tensor)
        return fail(ENOTSUP, "%s: expertd does not know what %s does", unknown->file->path,
                    unknown->tensor->name);
    if (!n_experts)
        return layer->by_role[ROLE_ROUTER].tensor
                   ? fail(ENOENT, "layer %u of %s has a router, but no routed experts in FP8", layer->number,
                          checkpoint->name)
                   : 0;

    int r = check_config(checkpoint, layer);
    if (r == 0)
        r = check_tensors(checkpoint, layer);
    if (r == 0)
        r = find_numbers(layer, ROLE_ROUTER, (TensorShape){2, {n_experts, hidden}}, &ret->weights);
    if (r == 0)
        r = find_numbers(layer, ROLE_BIAS, (TensorShape){1, {n_experts}}, &ret->bias);
    if (r == 0)
        r = find_numbers(layer, ROLE_SHARED_GATE, (TensorShape){2, {1, hidden}}, &ret->shared_gate);
    ret->uses_sigmoid = config->architecture->traits & HAS_SIGMOID;
    return r;
}

Choices choices_lay_out(const MxRouter *router, size_t n_tokens, Workspace *workspace) {
    Choices choices = {0};

    choices.experts = workspace_take(workspace, n_tokens * router->top_k * sizeof(uint32_t));
    choices.weights = workspace_take(workspace, n_tokens * router->top_k * sizeof(float));
    if (router->shared_gate.data)
        choices.shared_weights = workspace_take(workspace, n_tokens * sizeof(float));
    choices.scores = workspace_take(workspace, n_tokens * router->n_experts * sizeof(float));
    choices.corrected = workspace_take(workspace, router->n_experts * sizeof(float));
    choices.bias = workspace_take(workspace, router->n_experts * sizeof(float));
    return choices;
}

typedef struct {
    const MxLoops *loops;
    Numbers weights;
    size_t n_rows, hidden, n_tokens;
    const float *input;
    float *results; /* [n_tokens][n_rows] */
} Projection;

static size_t count_row_chunks(const Projection *job) {
    return align_up(job->n_rows, CHUNK_ROWS) / CHUNK_ROWS;
}

static void project_chunk(const void *argument, size_t chunk, unsigned thread) {
    const Projection *job = argument;
    size_t first_row = chunk % count_row_chunks(job) * CHUNK_ROWS,
           first_token = chunk / count_row_chunks(job) * CHUNK_TOKENS;

    for (size_t row = first_row; row < MIN(first_row + CHUNK_ROWS, job->n_rows); row++)
        for (size_t token = first_token; token < MIN(first_token + CHUNK_TOKENS, job->n_tokens); token++)
            job->results[token * job->n_rows + row] =
                job->loops->dot_plain(job->weights.data, (expertd_mx_type)job->weights.type,
                                      row * job->hidden, job->input + token * job->hidden, job->hidden);
}

static void project(expertd_mx_engine *engine, Projection job) {
    pool_share(engine->pool, project_chunk, &job,
               count_row_chunks(&job) * align_up(job.n_tokens, CHUNK_TOKENS) / CHUNK_TOKENS);
}

static int fail_for_scores(size_t token) {
    return fail(EDOM,
                "the scores of token %zu are not finite: gate.weight or its bias is damaged, or the input is "
                "too large",
                token);
}

static int choose(const MxRouter *router, const Choices *choices, size_t token) {
    const BlockConfig *config = router->config;
    uint32_t n_experts = router->n_experts, top_k = router->top_k,
             *experts = choices->experts + token * top_k;
    float *scores = choices->scores + token * n_experts, sum = LEAST_SUM;

    if (!router->uses_sigmoid)
        scores_softmax(scores, n_experts);
    for (uint32_t e = 0; e < n_experts; e++) {
        scores[e] = router->uses_sigmoid ? sigmoid(scores[e]) : scores[e];
        choices->corrected[e] = scores[e] + (router->bias.data ? choices->bias[e] : 0);
        if (!isfinite(choices->corrected[e]))
            return fail_for_scores(token);
    }
    if (config->n_groups_kept < config->n_groups)
        scores_keep_best_groups(choices->corrected, n_experts, config->n_groups, config->n_groups_kept);
    if (scores_list_best(choices->corrected, n_experts, top_k, experts) < top_k)
        return fail_for_scores(token);
    if ((config->architecture->traits & MASKS_WITH_ZERO) && config->n_groups_kept < config->n_groups &&
        choices->corrected[experts[top_k - 1]] <= 0)
        return fail(
            EDOM,
            "token %zu has too few scores above zero, so a %s would choose at random outside its groups",
            token, config->architecture->type);
    for (uint32_t i = 0; i < top_k; i++)
        sum += scores[experts[i]];
    for (uint32_t i = 0; i < top_k; i++)
        choices->weights[token * top_k + i] =
            scores[experts[i]] / (config->normalises ? sum : 1) * config->scale;
    return 0;
}

int router_run(expertd_mx_engine *engine, const MxRouter *router, size_t n_tokens, const float *input,
               const Choices *ret) {
    for (size_t i = 0; i < n_tokens * router->hidden; i++)
        if (!isfinite(input[i]))
            return fail(EDOM, "token %zu of the input is not finite", i / router->hidden);
    if (!router->n_experts)
        return 0;
    if (router->bias.data)
        numbers_widen(router->bias, router->n_experts, ret->bias);
    project(engine, (Projection){engine->loops, router->weights, router->n_experts, router->hidden, n_tokens,
                                 input, ret->scores});
    if (ret->shared_weights)
        project(engine, (Projection){engine->loops, router->shared_gate, 1, router->hidden, n_tokens, input,
                                     ret->shared_weights});
    for (size_t token = 0; token < n_tokens; token++) {
        if (choose(router, ret, token) < 0)
            return -EDOM;
        if (ret->shared_weights)
            ret->shared_weights[token] = sigmoid(ret->shared_weights[token]);
    }
    return 0;
}
