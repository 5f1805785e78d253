/* One MLP whose weights the caller has in memory, a tile of tokens at a time. The weights must be decoded
 * to float32, and the schedule says when. Streamed, each block is decoded as it is needed, and the threads
 * share out the outputs. Hoisted, all are decoded first, and each thread takes tiles of its own. A few
 * tokens take neither, but dot products straight from the FP8 bytes. */
#include <errno.h>

#include "base/error.h"
#include "client/mx/batch.h"
#include "client/mx/checkpoint.h"

/* A tile is this many tokens, in whole panels. A short one keeps its buffers in the cache, but streamed
 * weights are decoded again for each, so their tiles are longer. */
#define STREAMED_TILE 528
#define HOISTED_TILE 288

typedef struct {
    const expertd_mx_call *call;
    size_t hidden, intermediate;
    bool hoisted, by_dots;
    size_t tile_tokens, n_tiles;
    Workers workers;
    Matrix matrices[N_MATRICES];
    float *decoded;
    float *buffers; /* a batch's, for each thread if hoisted */
    size_t buffer_floats;
} MlpRun;

/* Hoisting decodes the weights once, and not for each tile, but every tile must then read them as floats. So
 * it is the default only if each thread has two full tiles, and the L3 cache holds half of those floats. */
static bool should_hoist(const expertd_mx_engine *engine, size_t n_tokens, size_t n_weights) {
    if (engine->schedule != EXPERTD_MX_BEST_SCHEDULE)
        return engine->schedule == EXPERTD_MX_HOISTED;
    return n_tokens >= 2 * HOISTED_TILE * engine->n_threads &&
           n_weights * sizeof(float) <= 2 * engine->l3_bytes;
}

static MlpRun lay_out(expertd_mx_engine *engine, size_t n_tokens, size_t hidden, size_t intermediate,
                      Workspace *workspace) {
    size_t n_weights = N_MATRICES * hoisted_floats(hidden, intermediate),
           panel = PANEL_VECTORS * engine->loops->lanes;
    MlpRun run = {.hidden = hidden,
                  .intermediate = intermediate,
                  .by_dots = loops_prefer_dots(engine->loops, EXPERTD_MX_NATIVE, n_tokens)};

    run.hoisted = !run.by_dots && should_hoist(engine, n_tokens, n_weights);

    size_t n_sharing = run.hoisted ? engine->n_threads : 1,
           longest = run.hoisted ? HOISTED_TILE : STREAMED_TILE;
    size_t n_even_tiles = align_up(MAX(divide_up(n_tokens, longest), 1), n_sharing);
    run.tile_tokens = align_up(MAX(divide_up(n_tokens, n_even_tiles), 1), run.by_dots ? 1 : panel);
    run.n_tiles = divide_up(n_tokens, run.tile_tokens);
    run.workers = workers_new(engine, run.tile_tokens, workspace);
    run.buffer_floats = run.tile_tokens * (hidden + 3 * intermediate);
    run.buffers = workspace_take(workspace, n_sharing * run.buffer_floats * sizeof(float));
    run.decoded = workspace_take(workspace, run.hoisted ? n_weights * sizeof(float) : 0);
    return run;
}

size_t expertd_mx_mlp_workspace(const expertd_mx_engine *engine, size_t n_tokens, size_t hidden,
                                size_t intermediate) {
    Workspace workspace = workspace_over(NULL);

    if (!engine || n_tokens > MOST_TOKENS || !is_dimension(hidden, SCALE_BLOCK) ||
        !is_dimension(intermediate, SCALE_BLOCK))
        return 0;
    lay_out((expertd_mx_engine *)engine, n_tokens, hidden, intermediate, &workspace);
    return workspace.used;
}

static size_t type_bytes(expertd_mx_type type) {
    return type == EXPERTD_MX_F32 ? sizeof(float) : sizeof(uint16_t);
}

static void run_tile(const void *job, size_t tile, unsigned thread) {
    const MlpRun *run = job;
    size_t first = tile * run->tile_tokens;
    Workers workers = run->workers;
    Batch batch =
        batch_of(workers.engine->loops, MIN(run->tile_tokens, run->call->n_tokens - first), run->by_dots);
    Input input = call_input(run->call, run->hidden);
    Output output = call_output(run->call, run->hidden);

    workers.alone = run->hoisted;
    workers.thread = thread;
    batch.inputs = run->buffers + thread * run->buffer_floats;
    batch.gate = batch.inputs + run->tile_tokens * run->hidden;
    batch.up = batch.gate + run->tile_tokens * run->intermediate;
    batch.middle = batch.up + run->tile_tokens * run->intermediate;
    input.rows += first * input.row_bytes;
    output.rows = (char *)output.rows + first * run->hidden * type_bytes(output.type);
    if (output.addend)
        output.addend = (const char *)output.addend + first * run->hidden * type_bytes(output.addend_type);

    batch_load(&workers, &batch, &input);
    batch_project(&workers, &batch, &run->matrices[MATRIX_GATE], batch.gate);
    batch_project(&workers, &batch, &run->matrices[MATRIX_UP], batch.up);
    batch_activate(&workers, &batch, &run->matrices[MATRIX_GATE], run->call->activation);
    batch_finish(&workers, &batch, &run->matrices[MATRIX_DOWN], &output);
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
    MlpRun run = lay_out(engine, call->n_tokens, hidden, intermediate, &workspace);
    run.call = call;
    r = describe_matrices(weights, run.matrices);
    if (r < 0)
        return r;
    if (!run.hoisted) {
        for (size_t tile = 0; tile < run.n_tiles; tile++)
            run_tile(&run, tile, 0);
        return 0;
    }
    for (size_t m = 0; m < N_MATRICES; m++)
        matrix_hoist(&run.workers, &run.matrices[m], run.decoded + m * hoisted_floats(hidden, intermediate));
    pool_share(engine->pool, run_tile, &run, run.n_tiles);
    return 0;
}
