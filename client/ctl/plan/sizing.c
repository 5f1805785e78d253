#include "client/ctl/plan/sizing.h"

/* The margin is for llama.cpp's code and compute buffers, and for the daemon. An arena that takes the last of
 * the memory is slower than a smaller one. */
#define LEAST_MARGIN (256 * MIB)
#define LEAST_ARENA (64 * MIB)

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

Sizing sizing_for(const Outline *model, const SizingRequest *request) {
    ContextCost cost = model->gguf.n_shards ? context_cost(&model->gguf, &request->cache) : (ContextCost){0};
    Sizing sizing = {.state = context_state_bytes(&cost), .margin = MAX(LEAST_MARGIN, request->memory / 10)};
    uint64_t fixed = model->dense_bytes + sizing.state + sizing.margin, rest = less(request->memory, fixed);

    if (model->gguf.n_shards) {
        uint64_t longest = MAX(MAX(cost.trained_tokens, request->n_tokens), CONTEXT_STEP);

        /* A context that is chosen here leaves the arena half of what there is. */
        sizing.n_tokens = request->n_tokens ? request->n_tokens
                                            : MAX(largest_context(&cost, longest, rest / 2), CONTEXT_STEP);
        sizing.is_shortened = !request->n_tokens && sizing.n_tokens < cost.trained_tokens;
        sizing.largest_context = rest < LEAST_ARENA ? 0 : largest_context(&cost, longest, rest - LEAST_ARENA);
        sizing.is_kv_rough = cost.is_rough;
        sizing.kv_cache = context_kv_bytes(&cost, sizing.n_tokens);
    }
    sizing.needed = fixed + sizing.kv_cache + LEAST_ARENA;
    sizing.fits = sizing.needed <= request->memory;
    sizing.arena =
        MIN(MAX(align_down(less(rest, sizing.kv_cache), HUGE_PAGE), LEAST_ARENA), outline_arena_bytes(model));
    if (request->arena)
        sizing.arena = MIN(sizing.arena, request->arena);
    return sizing;
}
