#include "client/llama/compute/dense_matmul.h"

/* Each thread quantises the row for itself, on its stack, which is quicker than waiting for another. */
#define MOST_INPUT_BYTES (64 * KIB)
/* With so many pieces each, threads finish at about the same time. */
#define PIECES_PER_THREAD 4

typedef struct {
    Rounds rounds; /* There is only one. */
    bool has_begun;
    Tensor *node;
    Kernel kernel;
    SavedOp saved;
} DenseMatmul;

/* One thread's view of the work. */
typedef struct {
    _Alignas(CACHE_LINE) uint8_t input[MOST_INPUT_BYTES];
    DenseMatmul *matmul;
    bool uses_plan;
    size_t piece_outputs, whole_outputs; /* Both are multiples of KERNEL_OUTPUTS. */
} DenseThread;

static uint32_t plan_round(void *job) {
    DenseThread *thread = job;

    if (thread->matmul->has_begun)
        return 0;
    thread->matmul->has_begun = true;
    return (uint32_t)((thread->whole_outputs + thread->piece_outputs - 1) / thread->piece_outputs);
}

static void multiply(const DenseThread *thread, size_t first, size_t n_outputs) {
    const Tensor *node = thread->matmul->node, *weights = node->src[0];
    const Kernel *kernel = &thread->matmul->kernel;
    const void *input = thread->input;
    float *outputs = (float *)node->data + first;
    KernelJob job = {(uint8_t *)weights->data + first * weights->nb[1], 0, n_outputs, 1, &input, &outputs};

    if (thread->uses_plan) {
        kernel_multiply(&kernel->plan, &job);
        return;
    }
    for (size_t i = 0; i < n_outputs; i++)
        kernel->dot((int)weights->ne[0], outputs + i, 0, job.weights + i * weights->nb[1], 0, input, 0, 1);
}

static void do_piece(void *job, uint32_t piece) {
    const DenseThread *thread = job;
    size_t first = piece * thread->piece_outputs, n_outputs = (size_t)thread->matmul->node->ne[0];
    size_t end = MIN(first + thread->piece_outputs, thread->whole_outputs);

    multiply(thread, first, end - first);
    /* An odd vocabulary leaves a few outputs over. Their job overlaps only this piece. */
    if (end == thread->whole_outputs && end < n_outputs)
        multiply(thread, n_outputs - KERNEL_OUTPUTS, KERNEL_OUTPUTS);
}

static void on_every_thread(Tensor *node, int index, int n_threads, void *matmul) {
    static const RoundsWork work = {plan_round, do_piece};
    DenseThread thread; /* An initialiser would clear the whole input. */

    thread.matmul = matmul;
    thread.whole_outputs = align_down((size_t)node->ne[0], KERNEL_OUTPUTS);
    thread.piece_outputs = kernel_piece_outputs(node->src[0]->nb[1],
                                                thread.whole_outputs / PIECES_PER_THREAD / (size_t)n_threads);
    thread.uses_plan = kernel_quantise(&thread.matmul->kernel.plan, node->src[1]->data, thread.input);
    /* ggml's form of a row is smaller than ours. */
    if (!thread.uses_plan)
        thread.matmul->kernel.convert(node->src[1]->data, thread.input, node->src[1]->ne[0]);
    rounds_join(&thread.matmul->rounds, &work, &thread, index, n_threads);
}

static bool multiplies_one_row(const Ggml *ggml, const Tensor *node) {
    return ggml_computes(ggml, node, ggml->op_mul_mat) && node->ne[0] >= KERNEL_OUTPUTS && node->ne[1] == 1 &&
           node->ne[2] == 1 && node->ne[3] == 1;
}

static bool has_usual_form(const Ggml *ggml, const Tensor *node) {
    const Tensor *weights = node->src[0], *input = node->src[1];

    return node->type == TYPE_F32 && input->type == TYPE_F32 && input->nb[0] == sizeof(float) &&
           !node->src[2] && weights->nb[1] == ggml->row_size(weights->type, weights->ne[0]);
}

size_t dense_matmuls_attach(Session *session, const Runner *runner, bool (*is_in_file)(const Tensor *)) {
    const Graph *graph = runner->graph;
    size_t most = 0, n = 0;

    for (int i = 0; i < graph->n_nodes; i++)
        most += multiplies_one_row(runner->ggml, graph->nodes[i]);

    DenseMatmul *matmuls = scratch_reserve(&session->dense, most * sizeof(DenseMatmul));
    for (int i = 0; matmuls && i < graph->n_nodes; i++) {
        Tensor *node = graph->nodes[i];

        if (!multiplies_one_row(runner->ggml, node) || !has_usual_form(runner->ggml, node) ||
            !is_in_file(node->src[0]))
            continue;

        Kernel kernel = kernels_get(&session->kernels, runner, node);
        if (!kernel.plan.few || kernel_input_size(&kernel.plan) > MOST_INPUT_BYTES)
            continue;
        matmuls[n] = (DenseMatmul){{runner->lanes}, .node = node, .kernel = kernel};
        matmuls[n].saved = ggml_make_custom(runner->ggml, node, on_every_thread, &matmuls[n]);
        n++;
        kernel_note_use(kernel.plan.type, kernel.plan.isa, USE_OWN_DENSE);
    }
    return n;
}

void dense_matmuls_detach(Session *session, size_t n_attached) {
    const DenseMatmul *matmuls = session->dense.bytes;

    for (size_t i = 0; i < n_attached; i++)
        ggml_restore_op(matmuls[i].node, &matmuls[i].saved);
}
