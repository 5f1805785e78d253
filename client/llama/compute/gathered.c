#include "client/llama/compute/gathered.h"

#include "base/error.h"

/* A wave has few rows, so that their copies stay in the caches. */
#define WAVE_ROWS 256
#define ROWS_PER_PIECE 8

typedef struct Wave Wave;

/* A custom node whose threads share out a number of pieces. */
typedef struct {
    Tensor node;
    Wave *wave;
    void (*do_piece)(const Wave *wave, uint32_t piece);
    uint32_t n_pieces;
    _Atomic uint32_t next;
} Loop;

struct Wave {
    PagedMatmul *matmul;
    Tensor *nodes[MOST_HELD_SLICES + 3];
    int n_nodes;
    Loop hashes, before, after;
    OneExpert ops[MOST_HELD_SLICES];

    /* Experts with so few rows that dot products give the same bits, with no copies and no barriers. */
    const expertd_slice *light[MOST_HELD_SLICES];
    uint32_t n_light;

    char *gathered;
    float *results;
    uint32_t n_rows;
    uint32_t rows[]; /* The routing's place for each row in those two buffers. */
};

static void run_loop(Tensor *node, int thread, int n_threads, void *userdata) {
    Loop *loop = userdata;

    for (uint32_t piece; (piece = loop->next++) < loop->n_pieces;)
        loop->do_piece(loop->wave, piece);
}

static void add_loop(Wave *wave, Loop *loop, void (*do_piece)(const Wave *, uint32_t), uint32_t n_pieces) {
    const Ggml *ggml = wave->matmul->run->runner.ggml;

    if (!n_pieces)
        return;
    *loop = (Loop){ggml_tensor_over(ggml, TYPE_F32, 1, 1, 1, loop), wave, do_piece, n_pieces};
    ggml_make_custom(ggml, &loop->node, run_loop, loop);
    wave->nodes[wave->n_nodes++] = &loop->node;
}

static int run_wave(Wave *wave) {
    int n_nodes = wave->n_nodes;

    wave->n_nodes = 0;
    return runner_run(&wave->matmul->run->runner, wave->nodes, n_nodes);
}

static void convert(const Wave *wave, uint32_t piece) {
    matmul_convert(wave->matmul, piece);
}

static void hash(const Wave *wave, uint32_t piece) {
    const GraphRun *run = wave->matmul->run;

    ledger_hash(&run->session->ledger, run->held.unhashed[piece]);
}

static uint32_t count_row_pieces(const Wave *wave) {
    return (wave->n_rows + ROWS_PER_PIECE - 1) / ROWS_PER_PIECE;
}

static void gather(const Wave *wave, uint32_t piece) {
    size_t size = wave->matmul->input_size;

    for (uint32_t i = piece * ROWS_PER_PIECE; i < MIN((piece + 1) * ROWS_PER_PIECE, wave->n_rows); i++)
        memcpy(wave->gathered + i * size, wave->matmul->inputs[wave->rows[i]], size);
}

static void scatter(const Wave *wave, uint32_t piece) {
    size_t length = (size_t)wave->matmul->node->ne[0];

    for (uint32_t i = piece * ROWS_PER_PIECE; i < MIN((piece + 1) * ROWS_PER_PIECE, wave->n_rows); i++)
        memcpy(wave->matmul->outputs[wave->rows[i]], wave->results + i * length, length * sizeof(float));
}

static void scatter_or_dot(const Wave *wave, uint32_t piece) {
    uint32_t n_scatters = count_row_pieces(wave), per_slice = wave->matmul->pieces_per_slice;

    if (piece < n_scatters)
        scatter(wave, piece);
    else
        matmul_multiply(wave->matmul, wave->light[(piece - n_scatters) / per_slice],
                        (piece - n_scatters) % per_slice);
}

static void plan(Wave *wave) {
    const PagedMatmul *matmul = wave->matmul;
    const GraphRun *run = matmul->run;
    const Routing *routing = &run->session->routing;
    uint32_t n_ops = 0;

    wave->n_light = wave->n_rows = 0;
    for (const expertd_slice *slice = run->held.slices; slice < run->held.slices + run->held.n_slices;
         slice++) {
        uint32_t n_rows = routing->n_rows[slice->index];

        if (n_rows <= matmul->kernel.most_dot_rows) {
            wave->light[wave->n_light++] = slice;
            continue;
        }
        one_expert_init(&wave->ops[n_ops++], run->runner.ggml, matmul->node, slice->data,
                        matmul->kernel.input_type, wave->gathered + wave->n_rows * matmul->input_size, n_rows,
                        wave->results + wave->n_rows * (size_t)matmul->node->ne[0]);
        for (uint32_t i = 0; i < n_rows; i++)
            wave->rows[wave->n_rows++] = routing->first_row[slice->index] + i;
    }
    add_loop(wave, &wave->hashes, hash, run->held.n_unhashed);
    add_loop(wave, &wave->before, gather, count_row_pieces(wave));
    for (uint32_t i = 0; i < n_ops; i++)
        wave->nodes[wave->n_nodes++] = &wave->ops[i].node;
    add_loop(wave, &wave->after, scatter_or_dot,
             count_row_pieces(wave) + wave->n_light * matmul->pieces_per_slice);
}

static Wave *wave_prepare(PagedMatmul *matmul) {
    Session *session = matmul->run->session;
    size_t most_rows = WAVE_ROWS + session->routing.most_rows;
    Wave *wave = scratch_reserve(&session->wave, sizeof(Wave) + most_rows * sizeof(uint32_t));

    if (!wave)
        return NULL;
    wave->matmul = matmul;
    wave->n_nodes = 0;
    wave->gathered = scratch_reserve(&session->gathered, most_rows * matmul->input_size);
    wave->results =
        scratch_reserve(&session->results, most_rows * (size_t)matmul->node->ne[0] * sizeof(float));
    return wave->gathered && wave->results ? wave : NULL;
}

int gathered_compute(PagedMatmul *matmul) {
    GraphRun *run = matmul->run;
    int n_conversions = matmul_begin(matmul);

    if (n_conversions < 0)
        return STATUS_FAILED;

    Wave *wave = wave_prepare(matmul);
    if (!wave) {
        error_describe("out of memory");
        graph_run_fail(run);
        return STATUS_FAILED;
    }
    expertd_count_op(run->session->client, EXPERTD_PREFILL_OPS);
    add_loop(wave, &wave->before, convert, (uint32_t)n_conversions);

    int status = run_wave(wave);
    while (status == STATUS_SUCCESS && matmul_next_wave(matmul, PROMPT_HELD_BYTES, WAVE_ROWS)) {
        plan(wave);
        status = run_wave(wave);
    }
    return run->failed ? STATUS_FAILED : status;
}
