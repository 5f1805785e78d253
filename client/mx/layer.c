/* A layer runs as the daemon serves it: one part of every chosen expert at a time, in whatever order they
 * arrive. So an arena with room for one matrix is enough. The scales come first and are kept, 3.5 KiB for
 * each matrix, since a client must not hold one slice while it waits for another. */
#include <errno.h>

#include "base/error.h"
#include "client/mx/batch.h"
#include "client/mx/call.h"
#include "client/mx/checkpoint.h"

/* One group's share of a call. A row is one token's use of one expert. */
typedef struct {
    const DeepseekGroup *group;
    uint32_t n_experts;
    uint32_t *experts, *n_rows; /* of those that were chosen */
    uint32_t *tokens, *places;  /* by row, expert after expert */
    Batch *batches;
    uint8_t *scales;
    float *inputs, *projections;
    Team team;
} GroupRun;

typedef struct {
    expertd_mx_engine *engine;
    const expertd_mx_checkpoint *checkpoint;
    expertd_model *model;
    const expertd_mx_call *call;
} Layer;

static size_t scale_bytes(const expertd_mx_checkpoint *checkpoint, const DeepseekGroup *group) {
    return checkpoint->hidden / SCALE_BLOCK * (group->intermediate / SCALE_BLOCK) * sizeof(float);
}

static GroupRun lay_out(const Layer *layer, const DeepseekGroup *group, size_t n_tokens, size_t top_k,
                        Workspace *workspace) {
    size_t lanes = layer->engine->path->lanes, n_rows = n_tokens * top_k,
           n_chosen = MIN(n_rows, group->n_experts);
    GroupRun run = {.group = group, .team = team_new(layer->engine, n_tokens, workspace)};

    run.experts = workspace_take(workspace, n_chosen * sizeof(uint32_t));
    run.n_rows = workspace_take(workspace, n_chosen * sizeof(uint32_t));
    run.tokens = workspace_take(workspace, n_rows * sizeof(uint32_t));
    run.places = workspace_take(workspace, n_rows * sizeof(uint32_t));
    run.batches = workspace_take(workspace, n_chosen * sizeof(Batch));
    run.scales =
        workspace_take(workspace, n_chosen * DEEPSEEK_MATRICES * scale_bytes(layer->checkpoint, group));
    run.inputs =
        workspace_take(workspace, align_up(n_tokens, lanes) * layer->checkpoint->hidden * sizeof(float));
    run.projections = workspace_take(workspace, 3 * (n_rows + n_chosen * (lanes - 1)) * group->intermediate *
                                                    sizeof(float));
    return run;
}

/* With `choices` NULL, every token goes to expert 0. */
static void sort_rows(GroupRun *run, const uint32_t *choices, size_t n_tokens, size_t top_k) {
    const VectorPath *path = run->team.engine->path;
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

        Batch batch = batch_of(path, n_sorted - first, path_prefers_dots(path, n_sorted - first));
        size_t size = batch.n_padded * run->group->intermediate;
        batch.inputs = run->inputs;
        batch.gate = next;
        batch.up = next + size;
        batch.middle = next + 2 * size;
        next += 3 * size;
        run->experts[run->n_experts] = expert;
        run->n_rows[run->n_experts] = n_sorted - first;
        run->batches[run->n_experts++] = batch;
    }
}

static void use_slice(const Layer *layer, const GroupRun *run, const expertd_slice *slice, Output output) {
    size_t hidden = layer->checkpoint->hidden, size = scale_bytes(layer->checkpoint, run->group),
           first_row = 0;
    size_t which = slice->part % DEEPSEEK_MATRICES;
    uint8_t *scales = run->scales + (slice->index * DEEPSEEK_MATRICES + which) * size;
    Matrix matrix = {slice->data, scales, EXPERTD_MX_ROW_MAJOR, hidden, run->group->intermediate};
    const Batch *batch = &run->batches[slice->index];
    Input input = call_input(layer->call, hidden);

    for (uint32_t i = 0; i < slice->index; i++)
        first_row += run->n_rows[i];
    input.tokens = run->tokens + first_row;
    output.places = run->places + first_row;
    if (slice->part < DEEPSEEK_MATRICES) {
        memcpy(scales, slice->data, size);
    } else if (which == DEEPSEEK_DOWN) {
        batch_activate(&run->team, batch, &matrix, layer->call->activation);
        matrix.n_inputs = run->group->intermediate;
        matrix.n_outputs = hidden;
        batch_finish(&run->team, batch, &matrix, &output);
    } else {
        batch_load(&run->team, batch, &input);
        batch_project(&run->team, batch, &matrix, which == DEEPSEEK_GATE ? batch->gate : batch->up);
    }
}

static int run_from_arena(const Layer *layer, const GroupRun *run, Output output) {
    expertd_request request = {run->group->number, run->n_experts, run->experts,
                               .n_tokens = (uint32_t)layer->call->n_tokens, .uses = run->n_rows};
    int r = expertd_acquire(layer->model, &request);
    expertd_slice slice;

    for (uint32_t part = 0; r == 0 && part < DEEPSEEK_PARTS; part++)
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

static int run_from_files(const Layer *layer, const GroupRun *run, Output output) {
    for (uint32_t part = 0; part < DEEPSEEK_PARTS; part++)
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

static int run_group(const Layer *layer, const DeepseekGroup *group, const expertd_mx_routing *routing,
                     Workspace workspace, Output output) {
    size_t top_k = routing ? routing->top_k : 1;
    GroupRun run = lay_out(layer, group, layer->call->n_tokens, top_k, &workspace);

    sort_rows(&run, routing ? routing->experts : NULL, layer->call->n_tokens, top_k);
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
    const DeepseekGroup *routed = checkpoint ? deepseek_group(checkpoint, layer, true) : NULL;
    const DeepseekGroup *shared = checkpoint ? deepseek_group(checkpoint, layer, false) : NULL;
    Layer whole = {(expertd_mx_engine *)engine, checkpoint};
    Workspace common = workspace_over(NULL);

    if (!engine || !(routed || shared) || n_tokens > MOST_TOKENS / MAX(top_k, 1))
        return 0;
    workspace_take(&common, n_tokens * (top_k + 1) * checkpoint->hidden * sizeof(float));

    Workspace first = common, second = common;
    if (routed)
        lay_out(&whole, routed, n_tokens, top_k, &first);
    if (shared)
        lay_out(&whole, shared, n_tokens, 1, &second);
    return MAX(first.used, second.used);
}

static int check_routing(const expertd_mx_routing *routing, const DeepseekGroup *routed, size_t n_tokens) {
    if (!routed != !routing->top_k)
        return fail(EINVAL, "layer %u has %s routed experts, but top_k is %u", routing->layer,
                    routed ? "its" : "no", routing->top_k);
    if (routed && (!routing->experts || !routing->weights))
        return fail(EINVAL, "the routing's experts or weights are NULL");
    if (n_tokens > MOST_TOKENS / MAX(routing->top_k, 1))
        return fail(E2BIG, "tokens x top_k may be at most %zu", MOST_TOKENS);
    for (size_t row = 0; routed && row < n_tokens * routing->top_k; row++) {
        if (routing->experts[row] >= routed->n_experts)
            return fail(ERANGE, "layer %u has no expert %u, only %u", routing->layer, routing->experts[row],
                        routed->n_experts);
        for (size_t other = row - row % routing->top_k; other < row; other++)
            if (routing->experts[other] == routing->experts[row])
                return fail(EINVAL, "token %zu has expert %u twice", row / routing->top_k,
                            routing->experts[row]);
    }
    return 0;
}

static int run_layer(const Layer *layer, const expertd_mx_routing *routing) {
    const expertd_mx_call *call = layer->call;
    const DeepseekGroup *shared = deepseek_group(layer->checkpoint, routing->layer, false);
    size_t hidden = layer->checkpoint->hidden;
    Workspace workspace = workspace_over(call->workspace);
    float *sums = workspace_take(&workspace, call->n_tokens * (routing->top_k + 1) * hidden * sizeof(float));
    float *rows = sums + call->n_tokens * hidden;
    Output output = call_output(call, hidden);

    if (routing->top_k) {
        int r = run_group(layer, deepseek_group(layer->checkpoint, routing->layer, true), routing, workspace,
                          (Output){rows, EXPERTD_MX_F32, .hidden = hidden});

        if (r < 0)
            return r;
        engine_share(layer->engine, mix_token, &(Mixture){routing, hidden, rows, sums}, call->n_tokens);
        output.addend = shared ? sums : NULL;
        output.addend_type = EXPERTD_MX_F32;
    }
    for (size_t token = 0; !shared && token < call->n_tokens; token++)
        layer->engine->path->store(&output, (Panel){token, 1, 1}, 0, hidden, sums + token * hidden);
    return shared ? run_group(layer, shared, NULL, workspace, output) : 0;
}

int expertd_mx_layer(expertd_mx_engine *engine, const expertd_mx_checkpoint *checkpoint, expertd_model *model,
                     const expertd_mx_routing *routing, const expertd_mx_call *call) {
    if (!engine || !checkpoint || !routing || !call)
        return fail_null_argument();

    const DeepseekGroup *routed = deepseek_group(checkpoint, routing->layer, true);
    if (!routed && !deepseek_group(checkpoint, routing->layer, false))
        return fail(ENOENT, "%s has no layer %u", checkpoint->name, routing->layer);
    if (call->routed)
        return fail(EINVAL, "a layer makes its own routed output, so the call's must be NULL");

    int r = check_routing(routing, routed, call->n_tokens);
    if (r == 0)
        r = call_check(
            call, checkpoint->hidden,
            expertd_mx_layer_workspace(engine, checkpoint, routing->layer, routing->top_k, call->n_tokens));
    if (r == 0 && call->n_tokens)
        r = run_layer(&(Layer){engine, checkpoint, model, call}, routing);
    if (r == 0 && expertd_catalog_check(checkpoint->catalog) < 0)
        r = fail(ESTALE, "%s", expertd_error());
    return r;
}
