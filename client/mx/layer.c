#include "client/mx/layer.h"

#include <errno.h>

#include "base/error.h"
#include "client/mx/batch.h"

/* One group's share of a call. A row is one token's use of one expert. */
typedef struct {
    const ExpertGroup *group;
    uint32_t n_experts;
    uint32_t *experts, *n_rows; /* of those that were chosen */
    uint32_t *tokens, *places;  /* by row, expert after expert */
    Batch *batches;
    float *scales, *inputs, *middle, *projections;
    Workers workers;
} GroupRun;

static size_t count_scales(const expertd_mx_checkpoint *checkpoint, const ExpertGroup *group) {
    return checkpoint->hidden / SCALE_BLOCK * (group->intermediate / SCALE_BLOCK);
}

static GroupRun lay_out(const LayerRun *layer, const ExpertGroup *group, size_t n_tokens, size_t top_k,
                        Workspace *workspace) {
    size_t lanes = layer->engine->loops->lanes, n_rows = n_tokens * top_k,
           n_chosen = MIN(n_rows, group->n_experts);
    GroupRun run = {.group = group, .workers = workers_new(layer->engine, n_tokens, workspace)};

    run.experts = workspace_take(workspace, n_chosen * sizeof(uint32_t));
    run.n_rows = workspace_take(workspace, n_chosen * sizeof(uint32_t));
    run.tokens = workspace_take(workspace, n_rows * sizeof(uint32_t));
    run.places = workspace_take(workspace, n_rows * sizeof(uint32_t));
    run.batches = workspace_take(workspace, n_chosen * sizeof(Batch));
    run.scales = workspace_take(workspace, n_chosen * N_MATRICES * count_scales(layer->checkpoint, group) *
                                               sizeof(float));
    run.inputs =
        workspace_take(workspace, align_up(n_tokens, lanes) * layer->checkpoint->hidden * sizeof(float));
    run.middle = workspace_take(workspace, align_up(n_tokens, lanes) * group->intermediate * sizeof(float));
    run.projections = workspace_take(workspace, 2 * (n_rows + n_chosen * (lanes - 1)) * group->intermediate *
                                                    sizeof(float));
    return run;
}

/* With `choices` NULL, every token goes to expert 0. */
static void sort_rows(const LayerRun *layer, GroupRun *run, const uint32_t *choices, size_t top_k) {
    size_t n_tokens = layer->call->n_tokens;
    const MxLoops *loops = run->workers.engine->loops;
    float *next = run->projections;
    uint32_t n_sorted = 0;

    for (uint32_t expert = 0; expert < run->group->n_experts; expert++) {
        uint32_t first = n_sorted;

        for (uint32_t row = 0; row < n_tokens * top_k; row++)
            if (!choices || choices[row] == expert) {
                run->tokens[n_sorted] = row / (uint32_t)top_k;
                run->places[n_sorted++] = row;
            }
        if (n_sorted == first)
            continue;

        Batch batch = batch_of(loops, n_sorted - first,
                               loops_prefer_dots(loops, EXPERTD_MX_ROW_MAJOR, n_sorted - first));
        size_t size = batch.n_padded * run->group->intermediate;
        batch.keeps_floats = layer->keeps_floats;
        batch.inputs = run->inputs;
        batch.gate = next;
        batch.up = next + size;
        batch.middle = run->middle;
        next += 2 * size;
        run->experts[run->n_experts] = expert;
        run->n_rows[run->n_experts] = n_sorted - first;
        run->batches[run->n_experts++] = batch;
    }
}

static void use_slice(const LayerRun *layer, const GroupRun *run, const expertd_slice *slice, Output output) {
    size_t hidden = layer->checkpoint->hidden, size = count_scales(layer->checkpoint, run->group),
           first_row = 0;
    size_t which = slice->part % N_MATRICES;
    float *scales = run->scales + (slice->index * N_MATRICES + which) * size;
    Matrix matrix = {slice->data, (uint8_t *)scales, EXPERTD_MX_ROW_MAJOR, hidden, run->group->intermediate};
    const Batch *batch = &run->batches[slice->index];
    Input input = call_input(layer->call, hidden);

    for (uint32_t i = 0; i < slice->index; i++)
        first_row += run->n_rows[i];
    input.is_float = layer->keeps_floats;
    input.tokens = run->tokens + first_row;
    output.places = run->places + first_row;
    if (slice->part < N_MATRICES) {
        numbers_widen((Numbers){slice->data, run->group->scale_types[which]}, size, scales);
    } else if (which == MATRIX_DOWN) {
        batch_activate(&run->workers, batch, &matrix, layer->call->activation);
        matrix.n_inputs = run->group->intermediate;
        matrix.n_outputs = hidden;
        batch_finish(&run->workers, batch, &matrix, &output);
    } else {
        batch_load(&run->workers, batch, &input);
        batch_project(&run->workers, batch, &matrix, which == MATRIX_GATE ? batch->gate : batch->up);
    }
}

static int run_from_arena(const LayerRun *layer, const GroupRun *run, Output output) {
    expertd_request request = {run->group->number, run->n_experts, run->experts,
                               .n_tokens = (uint32_t)layer->call->n_tokens, .uses = run->n_rows};
    int r = expertd_acquire(layer->model, &request);
    const ExpertGroup *shared = &layer->tensors->shared;
    expertd_slice slice;

    if (r == 0 && shared->n_experts && run->group != shared)
        r = expertd_prefetch(layer->model, &(expertd_request){shared->number, 1, &(uint32_t){0}}, NULL);
    for (uint32_t part = 0; r == 0 && part < N_PARTS; part++)
        while ((r = expertd_wait(layer->model, &slice)) > 0) {
            if (slice.size !=
                expertd_catalog_extents(layer->checkpoint->catalog, request.group, part)->length) {
                expertd_cancel(layer->model);
                return fail(EINVAL, "the model was not opened from this checkpoint");
            }
            use_slice(layer, run, &slice, output);
            /* A stale slice comes again by itself. */
            expertd_release(layer->model, &slice);
        }
    if (r == 0)
        return 0;
    r = fail(-r, "%s", expertd_error());
    expertd_cancel(layer->model);
    return r;
}

static int run_from_files(const LayerRun *layer, const GroupRun *run, Output output) {
    for (uint32_t part = 0; part < N_PARTS; part++)
        for (uint32_t i = 0; i < run->n_experts; i++) {
            const expertd_extent *extent = &expertd_catalog_extents(
                layer->checkpoint->catalog, run->group->number, part)[run->experts[i]];
            const uint8_t *file = layer->checkpoint->shards.files[extent->file].bytes;

            use_slice(layer, run,
                      &(expertd_slice){file + extent->offset, extent->length, part, run->experts[i], i},
                      output);
        }
    return 0;
}

static int run_group(const LayerRun *layer, const ExpertGroup *group, const expertd_mx_routing *routing,
                     Workspace workspace, Output output) {
    size_t top_k = routing ? routing->top_k : 1;
    GroupRun run = lay_out(layer, group, layer->call->n_tokens, top_k, &workspace);

    sort_rows(layer, &run, routing ? routing->experts : NULL, top_k);
    return layer->model ? run_from_arena(layer, &run, output) : run_from_files(layer, &run, output);
}

typedef struct {
    const expertd_mx_routing *routing;
    size_t hidden;
    const float *rows;
    float *sums;
} Mixture;

static void mix_token(const void *job, size_t token, unsigned thread) {
    const Mixture *mixture = job;
    size_t hidden = mixture->hidden, top_k = mixture->routing->top_k;
    float *sum = memset(mixture->sums + token * hidden, 0, hidden * sizeof(float));

    for (size_t row = token * top_k; row < (token + 1) * top_k; row++)
        for (size_t h = 0; h < hidden; h++)
            sum[h] += mixture->routing->weights[row] * mixture->rows[row * hidden + h];
}

size_t expertd_mx_layer_workspace(const expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint,
                                  uint32_t layer, uint32_t top_k, size_t n_tokens) {
    const CheckpointLayer *tensors = checkpoint_layer(checkpoint, layer);
    LayerRun whole = {(expertd_mx_engine *)engine, checkpoint};
    Workspace common = workspace_over(NULL);

    if (!engine || !tensors || !(tensors->routed.n_experts || tensors->shared.n_experts) ||
        n_tokens > MOST_TOKENS / MAX(top_k, 1))
        return 0;
    workspace_take(&common, n_tokens * (top_k + 1) * checkpoint->hidden * sizeof(float));

    Workspace first = common, second = common;
    if (tensors->routed.n_experts)
        lay_out(&whole, &tensors->routed, n_tokens, top_k, &first);
    if (tensors->shared.n_experts)
        lay_out(&whole, &tensors->shared, n_tokens, 1, &second);
    return MAX(first.used, second.used);
}

static int check_routing(const expertd_mx_routing *routing, uint32_t n_routed, size_t n_tokens) {
    if (!n_routed != !routing->top_k)
        return fail(EINVAL, "layer %u has %s routed experts, but top_k is %u", routing->layer,
                    n_routed ? "its" : "no", routing->top_k);
    if (n_routed && (!routing->experts || !routing->weights))
        return fail(EINVAL, "the routing's experts or weights are NULL");
    if (n_tokens > MOST_TOKENS / MAX(routing->top_k, 1))
        return fail(E2BIG, "tokens x top_k may be at most %zu", MOST_TOKENS);
    for (size_t row = 0; row < n_tokens * routing->top_k; row++) {
        if (routing->experts[row] >= n_routed)
            return fail(ERANGE, "layer %u has no expert %u, only %u", routing->layer, routing->experts[row],
                        n_routed);
        for (size_t other = row - row % routing->top_k; other < row; other++)
            if (routing->experts[other] == routing->experts[row])
                return fail(EINVAL, "token %zu has expert %u twice", row / routing->top_k,
                            routing->experts[row]);
    }
    return 0;
}

static int run_groups(const LayerRun *layer, const expertd_mx_routing *routing) {
    const expertd_mx_call *call = layer->call;
    const ExpertGroup *shared = layer->tensors->shared.n_experts ? &layer->tensors->shared : NULL;
    size_t hidden = layer->checkpoint->hidden;
    Workspace workspace = workspace_over(call->workspace);
    float *sums = workspace_take(&workspace, call->n_tokens * (routing->top_k + 1) * hidden * sizeof(float));
    float *rows = sums + call->n_tokens * hidden;
    Output output = call_output(call, hidden);

    if (routing->top_k) {
        int r = run_group(layer, &layer->tensors->routed, routing, workspace,
                          (Output){rows, EXPERTD_MX_F32, .hidden = hidden});

        if (r < 0)
            return r;
        pool_share(layer->engine->pool, mix_token, &(Mixture){routing, hidden, rows, sums}, call->n_tokens);
        output.addend = shared ? sums : NULL;
        output.addend_type = EXPERTD_MX_F32;
    }
    for (size_t token = 0; !shared && token < call->n_tokens; token++)
        layer->engine->loops->store(&output, (TokenPanel){token, 1, 1}, 0, hidden, sums + token * hidden);
    output.factors = layer->shared_weights;
    return shared ? run_group(layer, shared, NULL, workspace, output) : 0;
}

static int check_quantised(const CheckpointLayer *layer) {
    for (const TensorPlace *mlp = layer->by_role; mlp <= &layer->by_role[ROLE_SHARED]; mlp++)
        if (mlp->tensor)
            return fail(ENOTSUP, "%s: %s has the type %s, not F8_E4M3", mlp->file->path, mlp->tensor->name,
                        mlp->tensor->type);
    return 0;
}

int layer_run(void *job) {
    const LayerRun *layer = job;
    const expertd_mx_routing *routing = layer->routing;
    const expertd_mx_call *call = layer->call;
    int r = check_quantised(layer->tensors);

    if (r == 0)
        r = check_routing(routing, layer->tensors->routed.n_experts, call->n_tokens);
    if (r == 0)
        r = call_check(call, layer->checkpoint->hidden,
                       expertd_mx_layer_workspace(layer->engine, layer->checkpoint, routing->layer,
                                                  routing->top_k, call->n_tokens));
    if (r == 0 && call->n_tokens)
        r = run_groups(layer, routing);
    return r;
}

int expertd_mx_layer(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, expertd_model *model,
                     const expertd_mx_routing *routing, const expertd_mx_call *call) {
    LayerRun layer = {engine, checkpoint, model, call, routing};

    if (!engine || !checkpoint || !routing || !call)
        return fail_null_argument();
    if (call->routed)
        return fail(EINVAL, "a layer makes its own routed output, so the call's must be NULL");

    int r = checkpoint_require_layer(checkpoint, routing->layer, &layer.tensors);
    if (r < 0)
        return r;

    const SafeTensor *gate = layer.tensors->by_role[ROLE_SHARED_GATE].tensor;
    if (gate)
        return fail(ENOTSUP, "%s needs the unquantised input, so this layer runs only in expertd_mx_block()",
                    gate->name);
    return checkpoint_compute(checkpoint, layer_run, &layer);
}
