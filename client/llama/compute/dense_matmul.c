#include "client/llama/compute/dense_matmul.h"

/* Each thread quantises a single row for itself, on its stack, which is quicker than waiting for another. */
#define MOST_INPUT_BYTES (64 * KIB)
/* With so many chunks each, threads finish at about the same time. */
#define CHUNKS_PER_THREAD 4
/* The kernels unpack weights once for so many rows, and multiply them a few rows at a time. */
#define CHUNK_ROWS 128
#define ROWS_AT_A_TIME 4

/* Rows as the kernels take them. One that they refuse is in ggml's form, which is smaller. */
typedef struct {
    uint8_t *bytes;
    bool *is_refused;
} Quantised;

typedef struct {
    Rounds rounds;
    enum { DENSE_IDLE, DENSE_QUANTISING, DENSE_MULTIPLYING } state;
    Tensor *node;
    Kernel kernel;
    size_t n_rows, input_size;
    Quantised shared;
    /* It fills `shared`, unless it has one row or the product before it had the same input. */
    bool quantises;
} DenseMatmul;

/* One thread's view of the work. */
typedef struct {
    DenseMatmul *matmul;
    Quantised inputs;
    size_t rows_to_quantise, chunk_rows;
    size_t chunk_outputs, whole_outputs; /* Both are multiples of KERNEL_OUTPUTS. */
} DenseThread;

static void *row_of(const Tensor *tensor, size_t row) {
    size_t plane = row / (size_t)tensor->ne[1];

    return (char *)tensor->data + row % (size_t)tensor->ne[1] * tensor->nb[1] +
           plane % (size_t)tensor->ne[2] * tensor->nb[2] + plane / (size_t)tensor->ne[2] * tensor->nb[3];
}

static void quantise(const DenseThread *thread, size_t row) {
    const DenseMatmul *matmul = thread->matmul;
    const Tensor *input = matmul->node->src[1];
    uint8_t *to = thread->inputs.bytes + row * matmul->input_size;

    thread->inputs.is_refused[row] = !kernel_quantise(&matmul->kernel.plan, row_of(input, row), to);
    if (thread->inputs.is_refused[row])
        matmul->kernel.convert(row_of(input, row), to, input->ne[0]);
}

static void multiply(const DenseThread *thread, size_t first_row, size_t first, size_t n_outputs) {
    const DenseMatmul *matmul = thread->matmul;
    const Tensor *weights = matmul->node->src[0];
    const void *inputs[CHUNK_ROWS];
    float *outputs[CHUNK_ROWS];
    KernelJob job = {(uint8_t *)weights->data + first * weights->nb[1], 0, n_outputs, 0, inputs, outputs};

    for (size_t row = first_row; row < MIN(first_row + thread->chunk_rows, matmul->n_rows); row++) {
        inputs[job.n_rows] = thread->inputs.bytes + row * matmul->input_size;
        outputs[job.n_rows] = (float *)row_of(matmul->node, row) + first;
        for (size_t i = 0; thread->inputs.is_refused[row] && i < n_outputs; i++)
            matmul->kernel.dot((int)weights->ne[0], outputs[job.n_rows] + i, 0,
                               job.weights + i * weights->nb[1], 0, inputs[job.n_rows], 0, 1);
        job.n_rows += !thread->inputs.is_refused[row];
    }
    if (job.n_rows)
        kernel_multiply(&matmul->kernel.plan, &job);
}

static uint32_t plan_round(void *job) {
    const DenseThread *thread = job;
    DenseMatmul *matmul = thread->matmul;

    if (matmul->state == DENSE_MULTIPLYING)
        return 0;
    matmul->state = matmul->state == DENSE_IDLE && matmul->quantises ? DENSE_QUANTISING : DENSE_MULTIPLYING;
    if (matmul->state == DENSE_QUANTISING)
        return (uint32_t)divide_up(matmul->n_rows, thread->rows_to_quantise);
    return (uint32_t)(divide_up(thread->whole_outputs, thread->chunk_outputs) *
                      divide_up(matmul->n_rows, thread->chunk_rows));
}

/* Neighbouring chunks have the same rows, which stay in the second cache. */
static void do_chunk(void *job, uint32_t chunk) {
    const DenseThread *thread = job;
    const DenseMatmul *matmul = thread->matmul;

    if (matmul->state == DENSE_QUANTISING) {
        for (size_t row = chunk * thread->rows_to_quantise;
             row < MIN((chunk + 1) * thread->rows_to_quantise, matmul->n_rows); row++)
            quantise(thread, row);
        return;
    }

    size_t across = divide_up(thread->whole_outputs, thread->chunk_outputs),
           n_outputs = (size_t)matmul->node->ne[0];
    size_t first_row = chunk / across * thread->chunk_rows, first = chunk % across * thread->chunk_outputs;
    size_t end = MIN(first + thread->chunk_outputs, thread->whole_outputs);
    multiply(thread, first_row, first, end - first);
    /* An odd vocabulary leaves a few outputs over. Their job overlaps only this chunk. */
    if (end == thread->whole_outputs && end < n_outputs)
        multiply(thread, first_row, n_outputs - KERNEL_OUTPUTS, KERNEL_OUTPUTS);
}

static void on_every_thread(Tensor *node, int index, int n_threads, void *userdata) {
    static const RoundsWork work = {plan_round, do_chunk};
    _Alignas(CACHE_LINE) uint8_t own_row[MOST_INPUT_BYTES];
    DenseMatmul *matmul = userdata;
    size_t n_chunks = CHUNKS_PER_THREAD * (size_t)n_threads, n_blocks = divide_up(matmul->n_rows, CHUNK_ROWS);
    DenseThread thread = {
        .matmul = matmul,
        .inputs = matmul->n_rows > 1 ? matmul->shared : (Quantised){own_row, &(bool){false}},
        .rows_to_quantise = divide_up(matmul->n_rows, n_chunks),
        .chunk_rows = align_up(divide_up(matmul->n_rows, n_blocks), ROWS_AT_A_TIME),
        .whole_outputs = align_down((size_t)node->ne[0], KERNEL_OUTPUTS),
    };

    thread.chunk_outputs =
        kernel_chunk_outputs(node->src[0]->nb[1], thread.whole_outputs * n_blocks / n_chunks);
    if (matmul->n_rows == 1)
        quantise(&thread, 0);
    rounds_join(&matmul->rounds, &work, &thread, index, n_threads);
}

static bool has_usual_form(const Ggml *ggml, const Tensor *node) {
    const Tensor *weights = node->src[0], *input = node->src[1];

    return ggml_computes(ggml, node, ggml->op_mul_mat) && node->ne[0] >= KERNEL_OUTPUTS && node->ne[1] &&
           node->ne[2] && node->ne[3] && node->type == TYPE_F32 && input->type == TYPE_F32 &&
           input->nb[0] == sizeof(float) && !node->src[2] && weights->ne[2] == 1 && weights->ne[3] == 1 &&
           weights->nb[1] == ggml->row_size(weights->type, weights->ne[0]);
}

/* ggml streams one row of F32 as fast, and divides a router's few outputs among more threads. */
static bool is_worth_taking(const Tensor *node) {
    return node->src[0]->type != TYPE_F32 || node->ne[1] > 1;
}

/* ggml chooses its chain by the rows of one plane, however a chunk divides them. */
static bool prepare(DenseMatmul *matmul, Session *session, const Runner *runner, Tensor *node) {
    Kernel kernel = kernels_get(&session->kernels, runner, node);
    KernelPlan *plan = &kernel.plan;

    plan->few = plan->many = node->ne[1] <= plan->few_rows ? plan->few : plan->many;
    if (!plan->few || kernel_input_size(plan) > MOST_INPUT_BYTES)
        return false;
    *matmul = (DenseMatmul){{runner->lanes},
                            .node = node,
                            .kernel = kernel,
                            .n_rows = (size_t)(node->ne[1] * node->ne[2] * node->ne[3]),
                            .input_size = kernel_input_size(plan)};
    return true;
}

static bool shares_input(const DenseMatmul *a, const DenseMatmul *b) {
    return a->node->src[1] == b->node->src[1] && kernel_shares_inputs(&a->kernel.plan, &b->kernel.plan);
}

void dense_matmuls_attach(Session *session, const Runner *runner, bool (*is_in_file)(const Tensor *)) {
    const Graph *graph = runner->graph;
    size_t most = 0, n = 0, size = 0;

    for (int i = 0; i < graph->n_nodes; i++)
        most += graph->nodes[i]->op == runner->ggml->op_mul_mat;

    DenseMatmul *matmuls = scratch_reserve(&session->dense, most * sizeof(DenseMatmul));
    for (Tensor **node = graph->nodes; matmuls && node < graph->nodes + graph->n_nodes; node++)
        if (has_usual_form(runner->ggml, *node) && is_worth_taking(*node) && is_in_file((*node)->src[0]) &&
            prepare(&matmuls[n], session, runner, *node)) {
            size = MAX(size, matmuls[n].n_rows * (matmuls[n].input_size + sizeof(bool)));
            n++;
        }

    uint8_t *memory = scratch_reserve(&session->dense_inputs, size);
    if (!memory)
        return;
    for (DenseMatmul *matmul = matmuls; matmul < matmuls + n; matmul++) {
        matmul->shared = (Quantised){memory, (bool *)(memory + matmul->n_rows * matmul->input_size)};
        matmul->quantises = matmul->n_rows > 1 && !(matmul > matmuls && shares_input(matmul - 1, matmul));
        replace_node(&session->replacements, runner->ggml, matmul->node, on_every_thread, matmul);
        kernel_note_use(matmul->kernel.plan.type, matmul->kernel.plan.isa, USE_OWN_DENSE);
    }
}
