#include "client/llama/compute/expert_matmul.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

/* The weights of so many outputs stay in the first cache while each row goes past. */
#define DOT_OUTPUTS 16

bool graph_run_fail(GraphRun *run, int error) {
    if (!run->error) {
        text_copy_plain(run->cause, sizeof(run->cause), error_text());
        run->error = error;
    }
    return false;
}

static void look_to_next_layer(Session *session, const expertd_request *request) {
    const LayerRecord *next = lookahead_layer_after(&session->lookahead, request->group);

    lookahead_observe(&session->lookahead, session->client, request);
    if (next && lookahead_layer_after(&session->lookahead, next->group))
        session_stream(session, request,
                       (expertd_request){next->group, .n_parts = next->n_parts, .parts = next->parts});
}

bool matmul_request(PagedMatmul *matmul) {
    GraphRun *run = matmul->run;
    Routing *routing = &run->session->routing;
    uint32_t parts[MAX_PARTS], n_parts = matmul->n_sharing;

    if (run->error || !n_parts)
        return !run->error;

    int r = routing_read(routing, matmul->node->src[2], (uint32_t)matmul->node->src[0]->ne[2]);
    if (r < 0)
        return graph_run_fail(run, r);
    for (uint32_t i = 0; i < n_parts; i++)
        parts[i] = matmul[i].part;
    matmul->n_sharing = 0;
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
    r = expertd_acquire(run->session->model, &request);
    if (r < 0)
        return graph_run_fail(run, r);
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
    size_t choice_stride = input->nb[1], token_stride = input->nb[2];
    const char *inputs = input->data;

    if (converts_input(matmul)) {
        choice_stride = matmul->input_size;
        token_stride = choice_stride * (size_t)input->ne[1];
        inputs = scratch_reserve(&session->converted, token_stride * (size_t)input->ne[2]);
    }
    matmul->inputs = scratch_reserve(&session->inputs, n_rows * sizeof(void *));
    matmul->outputs = scratch_reserve(&session->outputs, n_rows * sizeof(float *));
    if (!inputs || !matmul->inputs || !matmul->outputs)
        return false;
    for (uint32_t i = 0; i < n_rows; i++) {
        uint32_t token = routing->rows[i] / routing->n_used, choice = routing->rows[i] % routing->n_used;

        matmul->inputs[i] = inputs + token * token_stride + (input->ne[1] == 1 ? 0 : choice * choice_stride);
        matmul->outputs[i] = (float *)((char *)node->data + token * node->nb[2] + choice * node->nb[1]);
        if (i >= n_rows - routing->n_skipped)
            memset(matmul->outputs[i], 0, (size_t)node->ne[0] * sizeof(float));
    }
    return true;
}

/* Asks for the slices and prepares the input. Returns how many chunks matmul_convert() must do, or -1. */
static int matmul_begin(PagedMatmul *matmul) {
    const Tensor *weights = matmul->node->src[0], *input = matmul->node->src[1];
    const Kernel *kernel = &matmul->kernel;
    GraphRun *run = matmul->run;
    size_t n_threads = (size_t)MAX(run->n_threads, 1), n_inputs = (size_t)(input->ne[1] * input->ne[2]);

    if (!matmul_request(matmul))
        return -1;
    /* A slice that arrives alone should have a chunk for every thread, and so should a token's inputs. */
    matmul->chunk_outputs =
        (uint32_t)kernel_chunk_outputs(weights->nb[1], (size_t)weights->ne[1] / n_threads);
    matmul->chunks_per_slice = (uint32_t)divide_up((size_t)weights->ne[1], matmul->chunk_outputs);
    matmul->inputs_per_chunk =
        (uint32_t)MAX(MIN(CHUNK_BYTES / sizeof(float) / (size_t)input->ne[0], n_inputs / n_threads), 1);
    matmul->input_size = matmul->uses_plan ? kernel_input_size(&kernel->plan)
                                           : run->runner.ggml->row_size(kernel->input_type, input->ne[0]);
    if (!locate_rows(matmul)) {
        graph_run_fail(run, fail_no_memory());
        return -1;
    }
    kernel_note_use(kernel->plan.type, kernel->plan.isa, matmul->uses_plan ? USE_OWN : USE_GGML);
    if (!converts_input(matmul) || (run->converter && shares_input(run->converter, matmul)))
        return 0;
    run->converter = matmul;
    return (int)divide_up(n_inputs, matmul->inputs_per_chunk);
}

static void matmul_convert(const PagedMatmul *matmul, uint32_t chunk) {
    const Tensor *input = matmul->node->src[1];
    size_t first = (size_t)chunk * matmul->inputs_per_chunk, n_choices = (size_t)input->ne[1];

    for (size_t row = first; row < MIN(first + matmul->inputs_per_chunk, n_choices * (size_t)input->ne[2]);
         row++) {
        const float *from = (const float *)((char *)input->data + row / n_choices * input->nb[2] +
                                            row % n_choices * input->nb[1]);
        void *to = (char *)matmul->run->session->converted.bytes + row * matmul->input_size;

        if (!matmul->uses_plan)
            matmul->kernel.convert(from, to, input->ne[0]);
        else if (!kernel_quantise(&matmul->kernel.plan, from, to))
            matmul->run->refused_row = true;
    }
}

/* Releases the slices in hand and takes the next. False when the matmul is done or has failed. */
static bool take_next_slices(PagedMatmul *matmul, size_t most_bytes, uint32_t most_rows) {
    GraphRun *run = matmul->run;
    Session *session = run->session;

    /* A stale slice comes again by itself. */
    while (run->held.n_slices)
        slice_hashes_release(&session->hashes, &run->held.slices[--run->held.n_slices], false);
    if (!session->routing.n_experts)
        return false;

    int r = held_take(&run->held, &session->hashes, most_bytes, session->routing.n_rows, most_rows);
    return r < 0 ? graph_run_fail(run, r) : r > 0;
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

static void matmul_multiply(const PagedMatmul *matmul, const expertd_slice *slice, uint32_t chunk) {
    const Routing *routing = &matmul->run->session->routing;
    size_t first = (size_t)chunk * matmul->chunk_outputs, first_row = routing->first_row[slice->index];
    KernelJob job = {
        .weights = slice->data,
        .first_output = first,
        .end_output = MIN(first + matmul->chunk_outputs, (size_t)matmul->node->ne[0]),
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
        for (int64_t choice = 0; choice < node->ne[1]; choice++)
            memset((char *)node->data + (size_t)token * node->nb[2] + (size_t)choice * node->nb[1], 0,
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

static uint32_t plan_direct_round(void *job) {
    PagedMatmul *matmul = job;
    GraphRun *run = matmul->run;
    Session *session = run->session;
    bool is_large = matmul->node->ne[2] > MOST_SMALL_BATCH_TOKENS;

    if (matmul->state == MATMUL_ATTACHED) {
        int n_conversions = matmul_begin(matmul);

        if (n_conversions >= 0 && session->routing.most_rows > kernel_most_chunk_rows(&matmul->kernel))
            graph_run_fail(run, fail(ERANGE, "a top-k routing chose one expert twice for a token"));
        if (run->error)
            return give_up(matmul);
        expertd_count_op(session->client, is_large ? EXPERTD_PREFILL_OPS : EXPERTD_DECODE_OPS);
        matmul->state = MATMUL_CONVERTING;
        if (matmul->looks_ahead)
            matmul->n_score_chunks =
                lookahead_begin(&session->lookahead, run->runner.ggml, matmul->group, matmul->node->src[1]);
        if (n_conversions || matmul->n_score_chunks)
            return (uint32_t)n_conversions + matmul->n_score_chunks;
    }
    if (matmul->state == MATMUL_CONVERTING && matmul->n_score_chunks)
        lookahead_send(&session->lookahead, session->model);
    matmul->n_score_chunks = 0;
    if (atomic_exchange(&run->refused_row, false))
        return convert_for_ggml(matmul);
    if (matmul->state != MATMUL_HASHING &&
        !take_next_slices(matmul, is_large ? PROMPT_HELD_BYTES : SIZE_MAX, UINT32_MAX))
        return run->error ? give_up(matmul) : 0;
    matmul->state =
        run->held.n_unhashed && matmul->state != MATMUL_HASHING ? MATMUL_HASHING : MATMUL_MULTIPLYING;
    return matmul->state == MATMUL_HASHING ? run->held.n_unhashed
                                           : run->held.n_slices * matmul->chunks_per_slice;
}

static void do_direct_chunk(void *job, uint32_t chunk) {
    const PagedMatmul *matmul = job;
    const GraphRun *run = matmul->run;

    if (matmul->state == MATMUL_CONVERTING && chunk < matmul->n_score_chunks)
        lookahead_score(&run->session->lookahead, chunk);
    else if (matmul->state == MATMUL_CONVERTING)
        matmul_convert(matmul, chunk - matmul->n_score_chunks);
    else if (matmul->state == MATMUL_HASHING)
        slice_hashes_take(&run->session->hashes, run->held.unhashed[chunk]);
    else
        matmul_multiply(matmul, &run->held.slices[chunk / matmul->chunks_per_slice],
                        chunk % matmul->chunks_per_slice);
}

static void on_every_thread(Tensor *node, int thread, int n_threads, void *job) {
    static const RoundsWork work = {plan_direct_round, do_direct_chunk};
    PagedMatmul *matmul = job;

    if (matmul->run->n_threads != n_threads)
        matmul->run->n_threads = n_threads;
    rounds_join(&matmul->rounds, &work, job, thread, n_threads);
}

void matmul_attach_direct(PagedMatmul *matmul) {
    matmul->state = MATMUL_ATTACHED;
    matmul->rounds.lanes = matmul->run->runner.lanes;
    matmul->uses_plan = matmul->kernel.plan.few;
    replace_node(&matmul->run->session->replacements, matmul->run->runner.ggml, matmul->node, on_every_thread,
                 matmul);
}

/* Few rows are gathered at a time, so that their copies stay in the caches. */
#define GATHERED_ROWS 256
/* A row has some thousands of floats, so these come near to CHUNK_BYTES. */
#define ROWS_PER_CHUNK 8

typedef struct Gathering Gathering;

/* A custom node whose threads share out a number of chunks. */
typedef struct {
    Tensor node;
    Gathering *gathering;
    void (*do_chunk)(const Gathering *gathering, uint32_t chunk);
    uint32_t n_chunks;
    _Atomic uint32_t next;
} Loop;

/* The small graph for the slices in hand. */
struct Gathering {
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

    for (uint32_t chunk; (chunk = loop->next++) < loop->n_chunks;)
        loop->do_chunk(loop->gathering, chunk);
}

static void add_loop(Gathering *gathering, Loop *loop, void (*do_chunk)(const Gathering *, uint32_t),
                     uint32_t n_chunks) {
    const Ggml *ggml = gathering->matmul->run->runner.ggml;

    if (!n_chunks)
        return;
    *loop = (Loop){ggml_tensor_over(ggml, TYPE_F32, 1, 1, 1, loop), gathering, do_chunk, n_chunks};
    ggml_make_custom(ggml, &loop->node, run_loop, loop);
    gathering->nodes[gathering->n_nodes++] = &loop->node;
}

static int run_nodes(Gathering *gathering) {
    int n_nodes = gathering->n_nodes;

    gathering->n_nodes = 0;
    return runner_run(&gathering->matmul->run->runner, gathering->nodes, n_nodes);
}

static void convert(const Gathering *gathering, uint32_t chunk) {
    matmul_convert(gathering->matmul, chunk);
}

static void hash(const Gathering *gathering, uint32_t chunk) {
    const GraphRun *run = gathering->matmul->run;

    slice_hashes_take(&run->session->hashes, run->held.unhashed[chunk]);
}

static uint32_t count_row_chunks(const Gathering *gathering) {
    return (uint32_t)divide_up(gathering->n_rows, ROWS_PER_CHUNK);
}

static void gather(const Gathering *gathering, uint32_t chunk) {
    size_t size = gathering->matmul->input_size;

    for (uint32_t i = chunk * ROWS_PER_CHUNK; i < MIN((chunk + 1) * ROWS_PER_CHUNK, gathering->n_rows); i++)
        memcpy(gathering->gathered + i * size, gathering->matmul->inputs[gathering->rows[i]], size);
}

static void scatter(const Gathering *gathering, uint32_t chunk) {
    size_t length = (size_t)gathering->matmul->node->ne[0];

    for (uint32_t i = chunk * ROWS_PER_CHUNK; i < MIN((chunk + 1) * ROWS_PER_CHUNK, gathering->n_rows); i++)
        memcpy(gathering->matmul->outputs[gathering->rows[i]], gathering->results + i * length,
               length * sizeof(float));
}

static void scatter_or_dot(const Gathering *gathering, uint32_t chunk) {
    uint32_t n_scatters = count_row_chunks(gathering), per_slice = gathering->matmul->chunks_per_slice;

    if (chunk < n_scatters)
        scatter(gathering, chunk);
    else
        matmul_multiply(gathering->matmul, gathering->light[(chunk - n_scatters) / per_slice],
                        (chunk - n_scatters) % per_slice);
}

static void plan_nodes(Gathering *gathering) {
    const PagedMatmul *matmul = gathering->matmul;
    const GraphRun *run = matmul->run;
    const Routing *routing = &run->session->routing;
    uint32_t n_ops = 0;

    gathering->n_light = gathering->n_rows = 0;
    for (const expertd_slice *slice = run->held.slices; slice < run->held.slices + run->held.n_slices;
         slice++) {
        uint32_t n_rows = routing->n_rows[slice->index];

        if (n_rows <= matmul->kernel.most_dot_rows) {
            gathering->light[gathering->n_light++] = slice;
            continue;
        }
        one_expert_init(&gathering->ops[n_ops++], run->runner.ggml, matmul->node, slice->data,
                        matmul->kernel.input_type,
                        gathering->gathered + gathering->n_rows * matmul->input_size, n_rows,
                        gathering->results + gathering->n_rows * (size_t)matmul->node->ne[0]);
        for (uint32_t i = 0; i < n_rows; i++)
            gathering->rows[gathering->n_rows++] = routing->first_row[slice->index] + i;
    }
    add_loop(gathering, &gathering->hashes, hash, run->held.n_unhashed);
    add_loop(gathering, &gathering->before, gather, count_row_chunks(gathering));
    for (uint32_t i = 0; i < n_ops; i++)
        gathering->nodes[gathering->n_nodes++] = &gathering->ops[i].node;
    add_loop(gathering, &gathering->after, scatter_or_dot,
             count_row_chunks(gathering) + gathering->n_light * matmul->chunks_per_slice);
}

static Gathering *gathering_prepare(PagedMatmul *matmul) {
    Session *session = matmul->run->session;
    size_t most_rows = GATHERED_ROWS + session->routing.most_rows;
    Gathering *gathering =
        scratch_reserve(&session->gathering, sizeof(Gathering) + most_rows * sizeof(uint32_t));

    if (!gathering)
        return NULL;
    gathering->matmul = matmul;
    gathering->n_nodes = 0;
    gathering->gathered = scratch_reserve(&session->gathered, most_rows * matmul->input_size);
    gathering->results =
        scratch_reserve(&session->results, most_rows * (size_t)matmul->node->ne[0] * sizeof(float));
    return gathering->gathered && gathering->results ? gathering : NULL;
}

int matmul_compute_gathered(PagedMatmul *matmul) {
    GraphRun *run = matmul->run;
    int n_conversions = matmul_begin(matmul);

    if (n_conversions < 0)
        return STATUS_FAILED;

    Gathering *gathering = gathering_prepare(matmul);
    if (!gathering) {
        graph_run_fail(run, fail_no_memory());
        return STATUS_FAILED;
    }
    expertd_count_op(run->session->client, EXPERTD_PREFILL_OPS);
    add_loop(gathering, &gathering->before, convert, (uint32_t)n_conversions);

    int status = run_nodes(gathering);
    while (status == STATUS_SUCCESS && take_next_slices(matmul, PROMPT_HELD_BYTES, GATHERED_ROWS)) {
        plan_nodes(gathering);
        status = run_nodes(gathering);
    }
    return run->error ? STATUS_FAILED : status;
}
