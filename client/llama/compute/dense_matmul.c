#include "client/llama/compute/dense_matmul.h"

#include "client/llama/load/registry.h"

/* Each thread quantises the row for itself, on its stack, which is quicker than waiting for another. */
#define MOST_INPUT_BYTES (64 * KIB)
/* With so many pieces each, threads finish at about the same time. */
#define PIECES_PER_THREAD 4

typedef struct {
    _Alignas(CACHE_LINE) _Atomic size_t next_output; /* Threads deal themselves pieces through this. */
    Tensor *node;
    KernelPlan plan;
    int32_t own_params[N_OP_PARAMS]; /* The node gets these back. */
} DenseMatmul;

static void multiply(const DenseMatmul *matmul, const void *input, size_t first, size_t n_outputs) {
    const Tensor *weights = matmul->node->src[0];
    float *outputs = (float *)matmul->node->data + first;
    KernelJob job = {(uint8_t *)weights->data + first * weights->nb[1], 0, n_outputs, 1, &input, &outputs};

    kernel_multiply(&matmul->plan, &job);
}

static void on_every_thread(Tensor *node, int thread, int n_threads, void *userdata) {
    DenseMatmul *matmul = userdata;
    size_t n_outputs = (size_t)node->ne[0], end = align_down(n_outputs, KERNEL_OUTPUTS);
    size_t step = kernel_piece_outputs(node->src[0]->nb[1], end / PIECES_PER_THREAD / (size_t)n_threads);
    _Alignas(CACHE_LINE) uint8_t input[MOST_INPUT_BYTES];

    kernel_quantise(&matmul->plan, node->src[1]->data, input);
    for (size_t first; (first = atomic_fetch_add(&matmul->next_output, step)) < end;) {
        multiply(matmul, input, first, MIN(step, end - first));
        /* An odd vocabulary leaves a few outputs over. Their job overlaps only this thread's last piece. */
        if (first + step >= end && end < n_outputs)
            multiply(matmul, input, n_outputs - KERNEL_OUTPUTS, KERNEL_OUTPUTS);
    }
}

static bool multiplies_one_row(const Ggml *ggml, const Tensor *node) {
    return node->op == ggml->op_mul_mat && (node->flags & ggml->compute_flag) == ggml->compute_flag &&
           node->ne[0] >= KERNEL_OUTPUTS && node->ne[1] == 1 && node->ne[2] == 1 && node->ne[3] == 1;
}

/* Only the file's own bytes are sure to have their type's layout: a copy may have been repacked. */
static bool has_usual_form(const Ggml *ggml, const Tensor *node) {
    const Tensor *weights = node->src[0], *input = node->src[1];

    return node->type == TYPE_F32 && input->type == TYPE_F32 && input->nb[0] == sizeof(float) &&
           !node->src[2] && weights->nb[1] == ggml->row_size(weights->type, weights->ne[0]) &&
           registry_find(weights->data);
}

size_t dense_matmuls_attach(Session *session, const Runner *runner) {
    const Graph *graph = runner->graph;
    size_t most = 0, n = 0;

    for (int i = 0; i < graph->n_nodes; i++)
        most += multiplies_one_row(runner->ggml, graph->nodes[i]);

    DenseMatmul *matmuls = scratch_reserve(&session->dense, most * sizeof(DenseMatmul));
    for (int i = 0; matmuls && i < graph->n_nodes; i++) {
        Tensor *node = graph->nodes[i];

        if (!multiplies_one_row(runner->ggml, node) || !has_usual_form(runner->ggml, node))
            continue;

        KernelPlan plan = kernels_get(&session->kernels, runner, node).plan;
        if (!plan.few || kernel_input_size(&plan) > MOST_INPUT_BYTES)
            continue;
        matmuls[n] = (DenseMatmul){.node = node, .plan = plan};
        memcpy(matmuls[n].own_params, node->op_params, sizeof(node->op_params));
        ggml_make_custom(runner->ggml, node, on_every_thread, &matmuls[n++]);
        kernel_note_use(&plan, USE_OWN_DENSE);
    }
    return n;
}

void dense_matmuls_detach(Session *session, const Runner *runner, size_t n_attached) {
    const DenseMatmul *matmuls = session->dense.bytes;

    for (size_t i = 0; i < n_attached; i++) {
        matmuls[i].node->op = runner->ggml->op_mul_mat;
        memcpy(matmuls[i].node->op_params, matmuls[i].own_params, sizeof(matmuls[i].own_params));
    }
}
