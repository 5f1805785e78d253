#include <errno.h>

#include "base/error.h"
#include "client/mx/batch.h"
#include "client/mx/checkpoint.h"

/* A tile is this many tokens. Streamed weights are decoded again for each tile, so their tiles are longer. */
#define STREAMED_TILE 528
#define HOISTED_TILE 288

typedef struct {
    const expertd_mx_call *call;
    size_t hidden, intermediate;
    bool hoisted, by_dots;
    size_t tile_tokens, n_tiles;
    Team team;
    Matrix matrices[N_MATRICES];
    float *decoded;
    float *buffers; /* a batch's, for each thread if hoisted */
    size_t buffer_floats;
} MlpPlan;

/* Hoisting pays when each thread has a full tile of its own, and the decoded weights mostly stay cached. */
static bool should_hoist(const expertd_mx_engine *engine, size_t n_tokens, size_t n_weights) {
    if (engine->schedule != EXPERTD_MX_BEST_SCHEDULE)
        return engine->schedule == EXPERTD_MX_HOISTED;
    return n_tokens >= 2 * HOISTED_TILE * engine->n_threads &&
           n_weights * sizeof(float) <= 2 * engine->l3_bytes;
}

static MlpPlan make_plan(expertd_mx_engine *engine, size_t n_tokens, size_t hidden, size_t intermediate,
                         Workspace *workspace) {
    size_t n_weights = N_MATRICES * hoisted_floats(hidden, intermediate),
           panel = PANEL_VECTORS * engine->path->lanes;
    MlpPlan plan = {.hidden = hidden,
                    .intermediate = intermediate,
                    .by_dots = path_prefers_dots(engine->path, EXPERTD_MX_NATIVE, n_tokens)};

    plan.hoisted = !plan.by_dots && should_hoist(engine, n_tokens, n_weights);

    size_t n_sharing = plan.hoisted ? engine->n_threads : 1,
           longest = plan.hoisted ? HOISTED_TILE : STREAMED_TILE;
    size_t n_even_tiles = align_up(MAX(align_up(n_tokens, longest) / longest, 1), n_sharing);
    plan.tile_tokens =
        align_up(MAX(align_up(n_tokens, n_even_tiles) / n_even_tiles, 1), plan.by_dots ? 1 : panel);
    plan.n_tiles = align_up(n_tokens, plan.tile_tokens) / plan.tile_tokens;
    plan.team = team_new(engine, plan.tile_tokens, workspace);
    plan.buffer_floats = plan.tile_tokens * (hidden + 3 * intermediate);
    plan.buffers = workspace_take(workspace, n_sharing * plan.buffer_floats * sizeof(float));
    plan.decoded = workspace_take(workspace, plan.hoisted ? n_weights * sizeof(float) : 0);
    return plan;
}

size_t expertd_mx_mlp_workspace(const expertd_mx_engine *engine, size_t n_tokens, size_t hidden,
                                size_t intermediate) {
    Workspace workspace = workspace_over(NULL);

    if (!engine || n_tokens > MOST_TOKENS || !is_dimension(hidden, SCALE_BLOCK) ||
        !is_dimension(intermediate, SCALE_BLOCK))
        return 0;
    make_plan((expertd_mx_engine *)engine, n_tokens, hidden, intermediate, &workspace);
    return workspace.used;
}

static size_t type_bytes(expertd_mx_type type) {
    return type == EXPERTD_MX_F32 ? sizeof(float) : sizeof(uint16_t);
}

static void run_tile(const void *job, size_t tile, unsigned thread) {
    const MlpPlan *plan = job;
    size_t first = tile * plan->tile_tokens;
    Team team = plan->team;
    Batch batch =
        batch_of(team.engine->path, MIN(plan->tile_tokens, plan->call->n_tokens - first), plan->by_dots);
    Input input = call_input(plan->call, plan->hidden);
    Output output = call_output(plan->call, plan->hidden);

    team.alone = plan->hoisted;
    team.thread = thread;
    batch.inputs = plan->buffers + thread * plan->buffer_floats;
    batch.gate = batch.inputs + plan->tile_tokens * plan->hidden;
    batch.up = batch.gate + plan->tile_tokens * plan->intermediate;
    batch.middle = batch.up + plan->tile_tokens * plan->intermediate;
    input.rows += first * input.row_bytes;
    output.rows = (char *)output.rows + first * plan->hidden * type_bytes(output.type);
    if (output.addend)
        output.addend = (const char *)output.addend + first * plan->hidden * type_bytes(output.addend_type);

    batch_load(&team, &batch, &input);
    batch_project(&team, &batch, &plan->matrices[MATRIX_GATE], batch.gate);
    batch_project(&team, &batch, &plan->matrices[MATRIX_UP], batch.up);
    batch_activate(&team, &batch, &plan->matrices[MATRIX_GATE], plan->call->activation);
    batch_finish(&team, &batch, &plan->matrices[MATRIX_DOWN], &output);
}

static int describe_matrices(const expertd_mx_weights *weights, Matrix matrices[N_MATRICES]) {
    static const char *const names[N_MATRICES] = {"gate", "up", "down"};
    const expertd_mx_matrix *given[N_MATRICES] = {&weights->gate, &weights->up, &weights->down};

    for (size_t m = 0; m < N_MATRICES; m++) {
        if (!given[m]->elements || !given[m]->scales)
            return fail(EINVAL, "the elements or the scales of %s are NULL", names[m]);
        matrices[m] = (Matrix){
            .elements = given[m]->elements,
            .scales = given[m]->scales,
            .layout = weights->layout,
            .n_inputs = m == MATRIX_DOWN ? weights->intermediate : weights->hidden,
            .n_outputs = m == MATRIX_DOWN ? weights->hidden : weights->intermediate,
            .shuffled = m != MATRIX_DOWN && weights->layout != EXPERTD_MX_ROW_MAJOR,
        };
    }
    return 0;
}

int expertd_mx_mlp(expertd_mx_engine *engine, const expertd_mx_weights *weights,
                   const expertd_mx_call *call) {
    if (!engine || !weights || !call)
        return fail_null_argument();

    size_t hidden = weights->hidden, intermediate = weights->intermediate;
    int unit = weights->layout == EXPERTD_MX_ROW_MAJOR ? SCALE_BLOCK : NEURON_TILE;
    if (!is_dimension(hidden, unit) || !is_dimension(intermediate, unit))
        return fail(EINVAL, "H = %zu and I = %zu must be multiples of %d, up to %zu", hidden, intermediate,
                    unit, LARGEST_DIMENSION);
    if ((unsigned)weights->layout > EXPERTD_MX_ROW_MAJOR)
        return fail(EINVAL, "there is no layout %d", (int)weights->layout);

    int r = call_check(call, hidden, expertd_mx_mlp_workspace(engine, call->n_tokens, hidden, intermediate));
    if (r < 0 || !call->n_tokens)
        return r;

    Workspace workspace = workspace_over(call->workspace);
    MlpPlan plan = make_plan(engine, call->n_tokens, hidden, intermediate, &workspace);
    plan.call = call;
    r = describe_matrices(weights, plan.matrices);
    if (r < 0)
        return r;
    if (!plan.hoisted) {
        for (size_t tile = 0; tile < plan.n_tiles; tile++)
            run_tile(&plan, tile, 0);
        return 0;
    }
    for (size_t m = 0; m < N_MATRICES; m++)
        matrix_hoist(&plan.team, &plan.matrices[m], plan.decoded + m * hoisted_floats(hidden, intermediate));
    pool_share(engine->pool, run_tile, &plan, plan.n_tiles);
    return 0;
}
