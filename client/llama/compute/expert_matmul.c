#include "client/llama/compute/expert_matmul.h"

#include "base/error.h"
#include "base/text.h"
#include "proto/bounds.h"

/* The weights of so many outputs stay in the first cache while each row goes past. */
#define DOT_OUTPUTS 16

bool graph_run_fail(GraphRun *run) {
    if (!run->failed)
        text_copy_plain(run->cause, sizeof(run->cause), error_text());
    run->failed = true;
    return false;
}

static void look_to_next_layer(Session *session, const expertd_request *request) {
    const Layer *next = layers_after(&session->layers, request->group);

    lookahead_observe(&session->lookahead, &session->layers, session->client, request);
    if (next && layers_after(&session->layers, next->group))
        session_stream(session, request,
                       (expertd_request){next->group, .n_parts = next->n_parts, .parts = next->parts});
}

bool matmul_request(PagedMatmul *matmul) {
    GraphRun *run = matmul->run;
    Routing *routing = &run->session->routing;
    uint32_t parts[MAX_PARTS], n_parts = matmul->n_opens;

    if (run->failed || !n_parts)
        return !run->failed;
    if (routing_read(routing, matmul->node->src[2], (uint32_t)matmul->node->src[0]->ne[2]) < 0)
        return graph_run_fail(run);
    for (uint32_t i = 0; i < n_parts; i++)
        parts[i] = matmul[i].part;
    matmul->n_opens = 0;
    run->converter = NULL;
    if (!routing->n_experts)
        return true;

    expertd_request request = {
        .group = matmul->group,
        .n_experts = routing->n_experts,
        .experts = routing->experts,
        .n_parts = n_parts,
        .parts = parts,
        .n_tokens = routing->n_tokens,
        .uses = routing->n_tokens > 1 ? routing->n_rows : NULL,
    };
    if (expertd_acquire(run->session->model, &request) < 0)
        return graph_run_fail(run);
    look_to_next_layer(run->session, &request);
    return true;
}

static bool converts_input(const PagedMatmul *matmul) {
    return matmul->uses_plan || matmul->kernel.convert;
}

static bool shares_input(const PagedMatmul *a, const PagedMatmul *b) {
    return a->node->src[1] == b->node->src[1] && a->uses_plan == b->uses_plan &&
           (a->uses_plan ? kernel_shares_inputs(&a->kernel.plan, &b->kernel.plan)
                         : a->kernel.input_type == b->kernel.input_type);
}

/* Finds each row's input and output, and clears the outputs of skipped rows. False if out of memory. */
static bool locate_rows(PagedMatmul *matmul) {
    Session *session = matmul->run->session;
    const Routing *routing = &session->routing;
    const Tensor *node = matmul->node, *input = node->src[1];
    uint32_t n_rows = routing->n_tokens * routing->n_used;
    size_t slot_stride = input->nb[1], token_stride = input->nb[2];
    const char *inputs = input->data;

    if (converts_input(matmul)) {
        slot_stride = matmul->input_size;
        token_stride = slot_stride * (size_t)input->ne[1];
        inputs = scratch_reserve(&session->converted, token_stride * (size_t)input->ne[2]);
    }
    matmul->inputs = scratch_reserve(&session->inputs, n_rows * sizeof(void *));
    matmul->outputs = scratch_reserve(&session->outputs, n_rows * sizeof(float *));
    if (!inputs || !matmul->inputs || !matmul->outputs)
        return false;
    for (uint32_t i = 0; i < n_rows; i++) {
        uint32_t token = routing->rows[i] / routing->n_used, slot = routing->rows[i] % routing->n_used;

        matmul->inputs[i] = inputs + token * token_stride + (input->ne[1] == 1 ? 0 : slot * slot_stride);
        matmul->outputs[i] = (float *)((char *)node->data + token * node->nb[2] + slot * node->nb[1]);
        if (i >= n_rows - routing->n_skipped)
            memset(matmul->outputs[i], 0, (size_t)node->ne[0] * sizeof(float));
    }
    return true;
}

int matmul_begin(PagedMatmul *matmul) {
    const Tensor *weights = matmul->node->src[0], *input = matmul->node->src[1];
    const Kernel *kernel = &matmul->kernel;
    GraphRun *run = matmul->run;
    size_t n_threads = (size_t)MAX(run->n_threads, 1), n_inputs = (size_t)(input->ne[1] * input->ne[2]);

    if (!matmul_request(matmul))
        return -1;
    /* A slice that arrives alone should have a piece for every thread, and so should a token's inputs. */
    matmul->piece_outputs =
        (uint32_t)kernel_piece_outputs(weights->nb[1], (size_t)weights->ne[1] / n_threads);
    matmul->pieces_per_slice = ((uint32_t)weights->ne[1] + matmul->piece_outputs - 1) / matmul->piece_outputs;
    matmul->inputs_per_piece =
        (uint32_t)MAX(MIN(PIECE_BYTES / sizeof(float) / (size_t)input->ne[0], n_inputs / n_threads), 1);
    matmul->input_size = matmul->uses_plan ? kernel_input_size(&kernel->plan)
                                           : run->runner.ggml->row_size(kernel->input_type, input->ne[0]);
    if (!locate_rows(matmul)) {
        error_describe("out of memory");
        graph_run_fail(run);
        return -1;
    }
    kernel_note_use(kernel->plan.type, kernel->plan.isa, matmul->uses_plan ? USE_OWN : USE_GGML);
    if (!converts_input(matmul) || (run->converter && shares_input(run->converter, matmul)))
        return 0;
    run->converter = matmul;
    return (int)divide_up(n_inputs, matmul->inputs_per_piece);
}

void matmul_convert(const PagedMatmul *matmul, uint32_t piece) {
    const Tensor *input = matmul->node->src[1];
    size_t first = (size_t)piece * matmul->inputs_per_piece, n_slots = (size_t)input->ne[1];

    for (size_t row = first; row < MIN(first + matmul->inputs_per_piece, n_slots * (size_t)input->ne[2]);
         row++) {
        const float *from = (const float *)((char *)input->data + row / n_slots * input->nb[2] +
                                            row % n_slots * input->nb[1]);
        void *to = (char *)matmul->run->session->converted.bytes + row * matmul->input_size;

        if (!matmul->uses_plan)
            matmul->kernel.convert(from, to, input->ne[0]);
        else if (!kernel_quantise(&matmul->kernel.plan, from, to))
            matmul->run->refused_row = true;
    }
}

bool matmul_next_wave(PagedMatmul *matmul, size_t most_bytes, uint32_t most_rows) {
    GraphRun *run = matmul->run;
    Session *session = run->session;

    /* A stale slice comes again by itself. */
    while (run->held.n_slices)
        ledger_release(&session->ledger, &run->held.slices[--run->held.n_slices], false);
    if (!session->routing.n_experts)
        return false;

    int r = held_take(&run->held, &session->ledger, most_bytes, session->routing.n_rows, most_rows);
    return r < 0 ? graph_run_fail(run) : r > 0;
}

static void prefetch(const expertd_slice *slice, size_t offset, size_t size) {
    for (size_t end = MIN(offset + size, slice->size); offset < end; offset += CACHE_LINE)
        __builtin_prefetch((const char *)slice->data + offset);
}

static void multiply_by_dots(const PagedMatmul *matmul, const expertd_slice *slice, const KernelJob *job) {
    const Tensor *weights = matmul->node->src[0];
    size_t stride = weights->nb[1];

    for (size_t first = job->first_output; first < job->end_output; first += DOT_OUTPUTS)
        for (uint32_t row = 0; row < job->n_rows; row++)
            for (size_t i = first; i < MIN(first + DOT_OUTPUTS, job->end_output); i++) {
                if (row == 0)
                    prefetch(slice, i * stride + PREFETCH_DISTANCE, stride);
                matmul->kernel.dot((int)weights->ne[0], job->outputs[row] + i, 0, job->weights + i * stride,
                                   0, job->inputs[row], 0, 1);
            }
}

void matmul_multiply(const PagedMatmul *matmul, const expertd_slice *slice, uint32_t piece) {
    const Routing *routing = &matmul->run->session->routing;
    size_t first = (size_t)piece * matmul->piece_outputs, first_row = routing->first_row[slice->index];
    KernelJob job = {
        .weights = slice->data,
        .first_output = first,
        .end_output = MIN(first + matmul->piece_outputs, (size_t)matmul->node->ne[0]),
        .n_rows = routing->n_rows[slice->index],
        .inputs = matmul->inputs + first_row,
        .outputs = matmul->outputs + first_row,
    };

    if (matmul->uses_plan)
        kernel_multiply(&matmul->kernel.plan, &job);
    else
        multiply_by_dots(matmul, slice, &job);
}

/* A failed matmul gives zeros, because the rest of the graph still runs and some ops assert on NaN. */
static uint32_t give_up(PagedMatmul *matmul) {
    const Tensor *node = matmul->node;

    for (int64_t token = 0; token < node->ne[2]; token++)
        for (int64_t slot = 0; slot < node->ne[1]; slot++)
            memset((char *)node->data + (size_t)token * node->nb[2] + (size_t)slot * node->nb[1], 0,
                   (size_t)node->ne[0] * sizeof(float));
    return 0;
}

/* For the types that can refuse a row, the trial has shown that ggml takes dot products of any number. */
static uint32_t convert_for_ggml(PagedMatmul *matmul) {
    matmul->uses_plan = false;
    matmul->run->converter = NULL;

    int n_conversions = matmul_begin(matmul);
    return n_conversions < 0 ? give_up(matmul) : (uint32_t)n_conversions;
}

static uint32_t plan_round(void *job) {
    PagedMatmul *matmul = job;
    GraphRun *run = matmul->run;
    Session *session = run->session;
    bool is_prompt = matmul->node->ne[2] > MOST_DOT_ROWS;

    if (matmul->state == MATMUL_ATTACHED) {
        int n_conversions = matmul_begin(matmul);

        if (n_conversions >= 0 && session->routing.most_rows > kernel_most_piece_rows(&matmul->kernel)) {
            error_describe("a top-k routing chose one expert twice for a token");
            graph_run_fail(run);
        }
        if (run->failed)
            return give_up(matmul);
        expertd_count_op(session->client, is_prompt ? EXPERTD_PREFILL_OPS : EXPERTD_DECODE_OPS);
        matmul->state = MATMUL_CONVERTING;
        if (matmul->looks_ahead)
            matmul->n_score_pieces = lookahead_begin(&session->lookahead, &session->layers, run->runner.ggml,
                                                     matmul->group, matmul->node->src[1]);
        if (n_conversions || matmul->n_score_pieces)
            return (uint32_t)n_conversions + matmul->n_score_pieces;
    }
    if (matmul->state == MATMUL_CONVERTING && matmul->n_score_pieces)
        lookahead_send(&session->lookahead, session->model);
    matmul->n_score_pieces = 0;
    if (atomic_exchange(&run->refused_row, false))
        return convert_for_ggml(matmul);
    if (matmul->state != MATMUL_HASHING &&
        !matmul_next_wave(matmul, is_prompt ? PROMPT_HELD_BYTES : SIZE_MAX, UINT32_MAX))
        return run->failed ? give_up(matmul) : 0;
    matmul->state =
        run->held.n_unhashed && matmul->state != MATMUL_HASHING ? MATMUL_HASHING : MATMUL_MULTIPLYING;
    return matmul->state == MATMUL_HASHING ? run->held.n_unhashed
                                           : run->held.n_slices * matmul->pieces_per_slice;
}

static void do_direct_piece(void *job, uint32_t piece) {
    const PagedMatmul *matmul = job;
    const GraphRun *run = matmul->run;

    if (matmul->state == MATMUL_CONVERTING && piece < matmul->n_score_pieces)
        lookahead_score(&run->session->lookahead, piece);
    else if (matmul->state == MATMUL_CONVERTING)
        matmul_convert(matmul, piece - matmul->n_score_pieces);
    else if (matmul->state == MATMUL_HASHING)
        ledger_hash(&run->session->ledger, run->held.unhashed[piece]);
    else
        matmul_multiply(matmul, &run->held.slices[piece / matmul->pieces_per_slice],
                        piece % matmul->pieces_per_slice);
}

static void on_every_thread(Tensor *node, int thread, int n_threads, void *job) {
    static const RoundsWork work = {plan_round, do_direct_piece};
    PagedMatmul *matmul = job;

    if (matmul->run->n_threads != n_threads)
        matmul->run->n_threads = n_threads;
    rounds_join(&matmul->rounds, &work, job, thread, n_threads);
}

void direct_attach(PagedMatmul *matmul) {
    matmul->state = MATMUL_ATTACHED;
    matmul->rounds.lanes = matmul->run->runner.lanes;
    matmul->uses_plan = matmul->kernel.plan.few;
    replace_node(&matmul->run->session->replacements, matmul->run->runner.ggml, matmul->node, on_every_thread,
                 matmul);
}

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
