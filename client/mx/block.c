/* A whole MoE block: the router, and then the layer for its choice. The workspace is the engine's own.
 * Activations stay in float32, as the sums do, since rounding them to FP8 would only lose accuracy. */
#include <errno.h>

#include "base/error.h"
#include "client/mx/layer.h"
#include "client/mx/router.h"

typedef struct {
    LayerRun layer;
    MxRouter router;
    Choices choices;
    expertd_mx_call call;
    float *kept_input; /* A copy, if the output overwrites the input. */
} MoeBlock;

/* Routing alone needs only the start of the workspace, and the rest is then never touched. */
static void lay_out(MoeBlock *block, Workspace *workspace) {
    const LayerRun *layer = &block->layer;
    expertd_mx_call *call = &block->call;

    block->choices = choices_lay_out(&block->router, call->n_tokens, workspace);
    call->workspace_bytes = expertd_mx_layer_workspace(
        layer->engine, layer->checkpoint, layer->tensors->number, block->router.top_k, call->n_tokens);
    call->workspace = workspace_take(workspace, call->workspace_bytes);
    if (call->input == call->output)
        block->kept_input = workspace_take(workspace, call->n_tokens * call->row_bytes);
}

static int prepare(MoeBlock *block, uint32_t number) {
    LayerRun *layer = &block->layer;
    Workspace workspace = workspace_over(NULL);
    int r = checkpoint_require_layer(layer->checkpoint, number, &layer->tensors);

    if (r == 0)
        r = router_prepare(layer->checkpoint, layer->tensors, &block->router);
    if (r < 0)
        return r;
    if (block->call.n_tokens > MOST_TOKENS / MAX(block->router.top_k, 1))
        return fail(E2BIG, "tokens x top_k may be at most %zu", MOST_TOKENS);
    block->call.row_bytes = layer->checkpoint->hidden * sizeof(float);
    lay_out(block, &workspace);

    void *memory = scratch_reserve(&layer->engine->block_memory, workspace.used);
    if (!memory)
        return fail(ENOMEM, "there is no memory for a batch of %zu tokens", block->call.n_tokens);
    workspace = workspace_over(memory);
    lay_out(block, &workspace);
    if (block->kept_input)
        block->call.input =
            memcpy(block->kept_input, block->call.input, block->call.n_tokens * block->call.row_bytes);
    return 0;
}

static int route(void *job) {
    MoeBlock *block = job;

    return router_run(block->layer.engine, &block->router, block->call.n_tokens, block->call.input,
                      &block->choices);
}

static int route_and_run(void *job) {
    int r = route(job);

    return r < 0 ? r : layer_run(&((MoeBlock *)job)->layer);
}

int expertd_mx_route(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, uint32_t layer,
                     size_t n_tokens, const float *input, uint32_t *ret_experts, float *ret_weights) {
    MoeBlock block = {{engine, checkpoint}, .call = {n_tokens, input}};

    if (!engine || !checkpoint || !input || !ret_experts || !ret_weights)
        return fail_null_argument();

    int r = prepare(&block, layer);
    if (r == 0)
        r = checkpoint_compute(checkpoint, route, &block);
    if (r < 0)
        return r;
    if (!block.router.top_k)
        return fail(EINVAL, "layer %u of %s is dense, and has no router", layer, checkpoint->name);
    memcpy(ret_experts, block.choices.experts, n_tokens * block.router.top_k * sizeof(uint32_t));
    memcpy(ret_weights, block.choices.weights, n_tokens * block.router.top_k * sizeof(float));
    return 0;
}

int expertd_mx_block(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, expertd_model *model,
                     uint32_t layer, size_t n_tokens, const float *input, float *output) {
    MoeBlock block = {{engine, checkpoint, model, &block.call, .keeps_floats = true},
                      .call = {n_tokens, input, .output = output, .output_type = EXPERTD_MX_F32}};

    if (!engine || !checkpoint || !input || !output)
        return fail_null_argument();

    int r = prepare(&block, layer);
    if (r < 0)
        return r;
    block.call.activation = checkpoint->config.activation;
    block.layer.routing =
        &(expertd_mx_routing){layer, block.router.top_k, block.choices.experts, block.choices.weights};
    block.layer.shared_weights = block.choices.shared_weights;
    return checkpoint_compute(checkpoint, route_and_run, &block);
}
