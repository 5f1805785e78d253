#include "client/sizing/sizing.h"

#include <inttypes.h>
#include <stdio.h>

/* The margin is for llama.cpp's code and compute buffers, and for the daemon. An arena that takes the last of
 * the memory is slower than a smaller one. It is more than the daemon usually keeps free, which likewise is a
 * share of the memory with a floor. Much more would refuse models that run. */
#define MARGIN_DIVISOR 10
#define LEAST_MARGIN (256 * MIB)
/* Room for one slice would work. This holds several as a rule, so that reading and computing overlap. */
#define LEAST_ARENA (64 * MIB)

ModelSizes model_sizes(const GgufModel *model) {
    ModelSizes sizes = {model};

    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++)
        for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors;
             tensor++) {
            if (gguf_model_only_drafts(model, tensor))
                continue;
            if (gguf_tensor_is_experts(tensor)) {
                sizes.expert_bytes += tensor->size;
                sizes.n_slices += tensor->dims[2];
            } else if (gguf_tensor_kind(tensor) == TENSOR_DENSE) {
                sizes.dense_bytes += tensor->size;
            }
        }
    return sizes;
}

static uint64_t largest_context(const ContextCost *cost, uint64_t most_tokens, uint64_t room) {
    uint64_t fitting = 0, too_long = align_up(most_tokens, CONTEXT_STEP) / CONTEXT_STEP + 1;

    while (fitting + 1 < too_long) {
        uint64_t middle = (fitting + too_long) / 2;

        *(context_kv_bytes(cost, middle * CONTEXT_STEP) <= room ? &fitting : &too_long) = middle;
    }
    return MIN(fitting * CONTEXT_STEP, most_tokens);
}

static uint64_t less(uint64_t bytes, uint64_t taken) {
    return bytes - MIN(bytes, taken);
}

Sizing sizing_for(const ModelSizes *model, const SizingRequest *request) {
    ContextCost cost = model->gguf->n_shards ? context_cost(model->gguf, &request->cache) : (ContextCost){0};
    Sizing sizing = {.state = context_state_bytes(&cost),
                     .margin = MAX(LEAST_MARGIN, request->memory / MARGIN_DIVISOR)};
    uint64_t fixed = model->dense_bytes + sizing.state + sizing.margin,
             rest = less(request->memory + request->gpu_bytes, fixed);

    if (model->gguf->n_shards) {
        uint64_t longest = MAX(MAX(cost.trained_tokens, request->n_tokens), CONTEXT_STEP);

        /* A context that is chosen here leaves the arena half of what there is. */
        sizing.n_tokens = request->n_tokens ? request->n_tokens
                                            : MAX(largest_context(&cost, longest, rest / 2), CONTEXT_STEP);
        sizing.is_shortened = !request->n_tokens && sizing.n_tokens < cost.trained_tokens;
        sizing.largest_context = rest < LEAST_ARENA ? 0 : largest_context(&cost, longest, rest - LEAST_ARENA);
        sizing.is_kv_rough = cost.is_rough;
        sizing.kv_cache = context_kv_bytes(&cost, sizing.n_tokens);
    }
    sizing.spare = less(rest, sizing.kv_cache);
    sizing.needed = less(fixed + sizing.kv_cache + LEAST_ARENA, request->gpu_bytes);
    sizing.fits = sizing.needed <= request->memory;
    sizing.is_hopeless = sizing.kv_cache + sizing.state > request->memory + request->gpu_bytes;
    sizing.arena =
        MIN(MAX(align_down(sizing.spare, huge_page_size()), LEAST_ARENA), model_arena_bytes(model));
    if (request->arena)
        sizing.arena = MIN(sizing.arena, request->arena);
    return sizing;
}

SizingAdvice sizing_advice(const Sizing *sizing) {
    SizingAdvice advice = {
        "the dense weights leave no room; choose a smaller quantisation, or put them on a GPU"};

    if (sizing->largest_context)
        snprintf(advice.text, sizeof(advice.text), "the largest context that fits is -c %" PRIu64,
                 sizing->largest_context);
    return advice;
}
