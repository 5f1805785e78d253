#include "client/llama/prefetch/router.h"

#include <math.h>
#include <string.h>

#include "client/routing/scores.h"

bool router_sorts(const Ggml *ggml, const Tensor *node) {
    const char *op = node->type == TYPE_I32 ? ggml->op_name(node->op) : "";

    return strcmp(op, "ARGSORT") == 0 || strcmp(op, "TOP_K") == 0;
}

static FileTensor named_like(const Tensor *tensor) {
    FileTensor result = {0};

    memcpy(result.name, tensor->name, sizeof(result.name) - 1);
    return result;
}

static bool is_leaf(const Tensor *tensor) {
    return !tensor->src[0];
}

/* Returns false for a node that leaves the experts in their order, or whose effect is not known. */
static bool read_step(const Ggml *ggml, const Tensor *node, RouterStep *ret) {
    static const char *const functions[] = {[STEP_SOFTMAX] = "SOFT_MAX",
                                            [STEP_SIGMOID] = "SIGMOID",
                                            [STEP_SOFTPLUS] = "SOFTPLUS",
                                            [STEP_SQRT] = "SQRT"};
    const char *op = ggml->op_description(node);

    if (strcmp(op, "ADD") == 0 && is_leaf(node->src[1]) && node->src[1]->type == TYPE_F32) {
        *ret = (RouterStep){STEP_BIAS, named_like(node->src[1])};
        return true;
    }
    /* The best groups' scores are written over a tensor of minus infinities. */
    if (strcmp(op, "SET_ROWS") == 0 && node->ne[1] <= MOST_EXPERT_GROUPS) {
        *ret = (RouterStep){STEP_BEST_GROUPS, .n_groups = (uint32_t)node->ne[1],
                            .n_groups_used = (uint32_t)node->src[0]->ne[1]};
        return true;
    }
    for (ret->kind = STEP_SOFTMAX; ret->kind <= STEP_SQRT; ret->kind++)
        if (strcmp(op, functions[ret->kind]) == 0)
            return true;
    return false;
}

Router router_find(const Ggml *ggml, const Tensor *ids) {
    Router router = {0};
    bool is_sorted = false;
    const Tensor *node = ids;

    for (int n = 0; ggml->op_description && !is_leaf(node) && node->op != ggml->op_mul_mat; n++) {
        if (n == MOST_NODES_FOLLOWED || router.n_steps == MOST_ROUTER_STEPS)
            return (Router){0};
        router.n_steps += is_sorted && read_step(ggml, node, &router.steps[router.n_steps]);
        is_sorted |= router_sorts(ggml, node);
        node = node->src[0];
    }

    const Tensor *weights = node->src[0];
    if (!is_sorted || node->op != ggml->op_mul_mat || !is_leaf(weights) || weights->ne[2] != 1)
        return (Router){0};
    router.weights = named_like(weights);
    router.type = weights->type;
    router.n_inputs = (uint32_t)weights->ne[0];
    router.n_experts = (uint32_t)weights->ne[1];
    router.row_size = ggml->row_size(weights->type, weights->ne[0]);
    return router;
}

bool router_bind(Router *router, FileLookup look_up, const void *model) {
    for (RouterStep *step = router->steps; step < router->steps + router->n_steps; step++)
        if (step->kind == STEP_BIAS &&
            !(step->bias.data = look_up(model, step->bias.name, router->n_experts * sizeof(float))))
            return false;
    router->weights.data = look_up(model, router->weights.name, router->n_experts * router->row_size);
    return router->weights.data;
}

static float map_score(const RouterStep *step, uint32_t expert, float score) {
    switch (step->kind) {
    case STEP_BIAS:
        return score + ((const float *)step->bias.data)[expert];
    case STEP_SIGMOID:
        return sigmoid(score);
    case STEP_SOFTPLUS:
        return MAX(score, 0) + log1pf(expf(-fabsf(score)));
    default:
        return sqrtf(score);
    }
}

static bool changes_order(const RouterStep *step) {
    return step->kind == STEP_BIAS || step->kind == STEP_BEST_GROUPS;
}

uint32_t router_choose(const Router *router, float *scores, uint32_t n, uint32_t *ret) {
    uint32_t n_skipped = 0;

    while (n_skipped < router->n_steps && !changes_order(&router->steps[n_skipped]))
        n_skipped++;
    for (uint32_t left = router->n_steps; left > n_skipped; left--) {
        const RouterStep *step = &router->steps[left - 1];

        if (step->kind == STEP_SOFTMAX)
            scores_softmax(scores, router->n_experts);
        else if (step->kind == STEP_BEST_GROUPS)
            scores_keep_best_groups(scores, router->n_experts, step->n_groups, step->n_groups_used);
        else
            for (uint32_t i = 0; i < router->n_experts; i++)
                scores[i] = map_score(step, i, scores[i]);
    }
    return scores_list_best(scores, router->n_experts, n, ret);
}
