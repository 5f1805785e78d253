#include "client/mx/batch.h"

#include <math.h>

#include "base/macros.h"

/* Threads load and activate so many values of a panel at a time: enough to be worth taking, while one
 * token still gives work to several. */
#define CHUNK_VALUES ((size_t)512)
/* Rows are read in order whatever their number, and threads share small chunks more evenly. */
#define WIDEST_ROW_DOT 128

Workspace workspace_over(void *memory) {
    size_t skipped = memory ? align_up((uintptr_t)memory, CACHE_LINE) - (uintptr_t)memory : 0;

    return (Workspace){memory ? (char *)memory + skipped : NULL, CACHE_LINE};
}

void *workspace_take(Workspace *workspace, size_t bytes) {
    char *taken = workspace->next;

    bytes = align_up(bytes, CACHE_LINE);
    workspace->used += bytes;
    workspace->next = taken ? taken + bytes : NULL;
    return taken;
}

/* A thread's scratch holds a decoded block and down's results for it. Dot products fit too: they take at most
 * four times the outputs, and then for a quarter of the lanes. */
static size_t scratch_floats(const Workers *workers) {
    return WIDEST_BLOCK * (BLOCK_DEPTH + align_up(workers->most_tokens, workers->engine->loops->lanes));
}

Workers workers_new(expertd_mx_engine *engine, size_t most_tokens, Workspace *workspace) {
    Workers workers = {.engine = engine, .most_tokens = most_tokens};

    workers.scratch = workspace_take(workspace, engine->n_threads * scratch_floats(&workers) * sizeof(float));
    return workers;
}

Batch batch_of(const MxLoops *loops, size_t n_tokens, bool by_dots) {
    if (by_dots)
        return (Batch){n_tokens, n_tokens, 1};
    return (Batch){n_tokens, align_up(n_tokens, loops->lanes), PANEL_VECTORS * loops->lanes};
}

static size_t count_panels(const Batch *batch) {
    return align_up(batch->n_padded, batch->panel_width) / batch->panel_width;
}

static TokenPanel panel_at(const Batch *batch, size_t number) {
    size_t first = number * batch->panel_width, width = MIN(batch->panel_width, batch->n_padded - first);

    return (TokenPanel){first, MIN(width, batch->n_tokens - first), width};
}

typedef struct {
    const Workers *workers;
    const Batch *batch;
    const Matrix *matrix;
    size_t block_width;
    const float *inputs;
    float *results;
    const Input *input;
    const Output *output;
    expertd_mx_activation activation;
} BatchStep;

static void run(ChunkFunction function, const BatchStep *job, size_t n_chunks) {
    if (!job->workers->alone)
        pool_share(job->workers->engine->pool, function, job, n_chunks);
    for (size_t chunk = 0; job->workers->alone && chunk < n_chunks; chunk++)
        function(job, chunk, job->workers->thread);
}

static size_t count_chunks(size_t n_values) {
    return align_up(n_values, CHUNK_VALUES) / CHUNK_VALUES;
}

static void load_chunk(const void *argument, size_t chunk, unsigned thread) {
    const BatchStep *job = argument;
    size_t hidden = job->input->hidden, per_panel = count_chunks(hidden),
           first = chunk % per_panel * CHUNK_VALUES;
    TokenPanel panel = panel_at(job->batch, chunk / per_panel);

    job->workers->engine->loops->load(job->input, panel, first, MIN(CHUNK_VALUES, hidden - first),
                                      job->batch->inputs + panel.first * hidden);
}

void batch_load(const Workers *workers, const Batch *batch, const Input *input) {
    run(load_chunk, &(BatchStep){workers, batch, .input = input},
        count_panels(batch) * count_chunks(input->hidden));
}

/* A block is as wide as it can be while it and its results fit the L2 cache, beside the inputs and the next
 * weights. Every thread must get an equal share of chunks, or so many that one more matters little. */
static size_t choose_block_width(const Workers *workers, const Batch *batch, const Matrix *matrix) {
    bool by_dots = batch->panel_width == 1;
    size_t widest_dot = matrix->layout == EXPERTD_MX_ROW_MAJOR ? WIDEST_ROW_DOT : WIDEST_DOT;
    size_t width = by_dots ? widest_dot : WIDEST_BLOCK,
           n_threads = workers->alone ? 1 : workers->engine->n_threads;

    while (width > MX_BLOCK &&
           ((!by_dots && width * (BLOCK_DEPTH + workers->most_tokens) * sizeof(float) >
                             workers->engine->l2_bytes * 5 / 8) ||
            matrix->n_outputs % width ||
            (matrix->n_outputs / width % n_threads && matrix->n_outputs / width < 4 * n_threads)))
        width /= 2;
    return width;
}

static const float *hoisted_block(const Matrix *matrix, size_t k, size_t n) {
    return matrix->hoisted + (n - n % WIDEST_BLOCK) * matrix->n_inputs + k * WIDEST_BLOCK +
           n % WIDEST_BLOCK * BLOCK_DEPTH;
}

static PrefetchCursor ahead_of(const void *start, size_t row_bytes, size_t stride, size_t n_rows,
                               size_t n_steps) {
    size_t n_lines = n_rows * align_up(row_bytes, CACHE_LINE) / CACHE_LINE, n_turns = n_steps * AHEAD_TURNS;

    return (PrefetchCursor){start, 0, row_bytes, stride, n_rows, (n_lines + n_turns - 1) / n_turns};
}

static PrefetchCursor weights_ahead(const Matrix *matrix, size_t k, size_t n, size_t count, size_t n_steps) {
    if (k == matrix->n_inputs)
        return (PrefetchCursor){0};
    if (matrix->hoisted)
        return ahead_of(hoisted_block(matrix, k, n), count * BLOCK_DEPTH * sizeof(float), 0, 1, n_steps);

    const uint8_t *first = matrix_element(matrix, k, n);
    /* One byte more reaches the last line of a row that does not start at one. */
    size_t slack = (uintptr_t)first % CACHE_LINE != 0;
    if (matrix->layout == EXPERTD_MX_ROW_MAJOR)
        return ahead_of(first, BLOCK_DEPTH + slack, matrix->n_inputs, count, n_steps);
    return ahead_of(first, count * QUAD + slack, (size_t)(matrix_element(matrix, k + QUAD, n) - first),
                    BLOCK_DEPTH / QUAD, n_steps);
}

/* Computes outputs `n` onward of every panel, and stores them in results[panel][n_kept][width] from `at`. */
static void multiply_columns(const BatchStep *job, size_t n, float *results, size_t n_kept, size_t at,
                             float *decoded) {
    const MxLoops *loops = job->workers->engine->loops;
    const Matrix *matrix = job->matrix;
    size_t count = job->block_width, depth = matrix->n_inputs, n_panels = count_panels(job->batch);
    size_t n_steps = count / loops->step_outputs;

    if (job->batch->panel_width == 1) {
        loops->dot(matrix, n, count, (Dots){n_panels, job->inputs, results + at, n_kept});
        return;
    }
    for (size_t k = 0; k < depth; k += BLOCK_DEPTH) {
        PrefetchCursor ahead[2] = {weights_ahead(matrix, k + BLOCK_DEPTH, n, count, n_steps * n_panels)};

        if (!matrix->hoisted)
            loops->decode(matrix, k, n, count, decoded);
        for (size_t p = 0; p < n_panels; p++) {
            TokenPanel panel = panel_at(job->batch, p), next = panel_at(job->batch, (p + 1) % n_panels);
            size_t next_k = next.first ? k : (k + BLOCK_DEPTH) % depth;

            ahead[1] = ahead_of(job->inputs + next.first * depth + next_k * next.width,
                                BLOCK_DEPTH * next.width * sizeof(float), 0, 1, n_steps);
            loops->multiply(matrix->hoisted ? hoisted_block(matrix, k, n) : decoded, count,
                            job->inputs + panel.first * depth + k * panel.width, panel.width,
                            results + panel.first * n_kept + at * panel.width, k > 0, ahead);
        }
    }
}

static float *scratch_of(const Workers *workers, unsigned thread) {
    return workers->scratch + thread * scratch_floats(workers);
}

static void project_chunk(const void *argument, size_t chunk, unsigned thread) {
    const BatchStep *job = argument;
    size_t n = chunk * job->block_width;

    multiply_columns(job, n, job->results, job->matrix->n_outputs, n, scratch_of(job->workers, thread));
}

void batch_project(const Workers *workers, const Batch *batch, const Matrix *matrix, float *results) {
    size_t width = choose_block_width(workers, batch, matrix);

    run(project_chunk, &(BatchStep){workers, batch, matrix, width, batch->inputs, results},
        matrix->n_outputs / width);
}

static void finish_chunk(const void *argument, size_t chunk, unsigned thread) {
    const BatchStep *job = argument;
    size_t count = job->block_width, n = chunk * count;
    float *decoded = scratch_of(job->workers, thread), *results = decoded + WIDEST_BLOCK * BLOCK_DEPTH;

    multiply_columns(job, n, results, count, 0, decoded);
    for (size_t p = 0; p < count_panels(job->batch); p++) {
        TokenPanel panel = panel_at(job->batch, p);

        job->workers->engine->loops->store(job->output, panel, n, count, results + panel.first * count);
    }
}

void batch_finish(const Workers *workers, const Batch *batch, const Matrix *down, const Output *output) {
    size_t width = choose_block_width(workers, batch, down);

    run(finish_chunk, &(BatchStep){workers, batch, down, width, batch->middle, .output = output},
        down->n_outputs / width);
}

static float activate(float g, expertd_mx_activation activation) {
    switch (activation) {
    case EXPERTD_MX_SILU:
        return g / (1 + expf(-g));
    case EXPERTD_MX_GELU:
        return 0.5F * g * (1 + erff(g * (float)M_SQRT1_2));
    case EXPERTD_MX_GELU_TANH:
        return 0.5F * g * (1 + tanhf(0.7978845608F * (g + 0.044715F * g * g * g)));
    case EXPERTD_MX_SWISH:
        return g / (1 + expf(-1.702F * g));
    default:
        return g < 0 ? 0 : g;
    }
}

static void round_to_fp8(float values[MX_BLOCK]) {
    uint8_t elements[MX_BLOCK];
    float scale = fp8_scales[fp8_quantise_block(values, elements)];

    for (size_t i = 0; i < MX_BLOCK; i++)
        values[i] = fp8_elements[elements[i]] * scale;
}

static void activate_chunk(const void *argument, size_t chunk, unsigned thread) {
    const BatchStep *job = argument;
    size_t size = job->matrix->n_outputs, per_panel = count_chunks(size),
           first = chunk % per_panel * CHUNK_VALUES;
    TokenPanel panel = panel_at(job->batch, chunk / per_panel);

    for (size_t i = first; i < MIN(first + CHUNK_VALUES, size); i += MX_BLOCK)
        for (size_t token = 0, base = panel.first * size; token < panel.width; token++, base++) {
            float values[MX_BLOCK] = {0};

            for (size_t j = 0; j < MX_BLOCK && token < panel.n_tokens; j++) {
                size_t at = base + (job->matrix->shuffled ? shuffled_column(i + j) : i + j) * panel.width;

                values[j] = activate(job->batch->gate[at], job->activation) * job->batch->up[at];
            }

            if (!job->batch->keeps_floats)
                round_to_fp8(values);
            for (size_t j = 0; j < MX_BLOCK; j++)
                job->batch->middle[base + (i + j) * panel.width] = values[j];
        }
}

void batch_activate(const Workers *workers, const Batch *batch, const Matrix *like,
                    expertd_mx_activation activation) {
    run(activate_chunk, &(BatchStep){workers, batch, like, .activation = activation},
        count_panels(batch) * count_chunks(like->n_outputs));
}

static void hoist_chunk(const void *argument, size_t chunk, unsigned thread) {
    const BatchStep *job = argument;
    size_t per_column = job->matrix->n_inputs / BLOCK_DEPTH, n = chunk / per_column * WIDEST_BLOCK;

    job->workers->engine->loops->decode(job->matrix, chunk % per_column * BLOCK_DEPTH, n,
                                        MIN(WIDEST_BLOCK, job->matrix->n_outputs - n),
                                        job->results + chunk * WIDEST_BLOCK * BLOCK_DEPTH);
}

void matrix_hoist(const Workers *workers, Matrix *matrix, float *to) {
    run(hoist_chunk, &(BatchStep){workers, .matrix = matrix, .results = to},
        matrix->n_inputs / BLOCK_DEPTH * (align_up(matrix->n_outputs, WIDEST_BLOCK) / WIDEST_BLOCK));
    matrix->hoisted = to;
}
