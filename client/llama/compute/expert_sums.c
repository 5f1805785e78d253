#include "client/llama/compute/expert_sums.h"

#include "client/kernels/kernels.h"

static void on_every_thread(Tensor *product, int thread, int n_threads, void *total) {
    size_t length = (size_t)product->ne[0], n_steps = length / SUM_STEP * (size_t)product->ne[2];
    size_t at = n_steps * thread / n_threads * SUM_STEP, end = n_steps * (thread + 1) / n_threads * SUM_STEP;

    for (size_t n; at < end; at += n) {
        size_t token = at / length, n_terms = (size_t)product->ne[1];
        size_t first = token * n_terms * length + at % length;

        n = MIN(end, (token + 1) * length) - at;
        kernel_weighted_sum(&(WeightedSum){
            .terms = (const float *)product->src[0]->data + first,
            .weights = (const float *)product->src[1]->data + token * n_terms,
            .n_terms = n_terms,
            .stride = length,
            .length = n,
            .products = (float *)product->data + first,
            .total = (float *)total + at,
        });
    }
}

static bool is_contiguous(const Tensor *tensor, int64_t ne0, int64_t ne1, int64_t ne2) {
    return tensor->type == TYPE_F32 && tensor->ne[0] == ne0 && tensor->ne[1] == ne1 && tensor->ne[2] == ne2 &&
           tensor->ne[3] == 1 && tensor->nb[0] == sizeof(float) &&
           tensor->nb[1] == (size_t)ne0 * sizeof(float) && tensor->nb[2] == (size_t)ne1 * tensor->nb[1];
}

static bool weighs_rows(const Ggml *ggml, const Tensor *node) {
    const int64_t *ne = node->ne;

    return ggml_computes(ggml, node, ggml->op_mul) && ne[0] % SUM_STEP == 0 && ne[1] > 1 &&
           is_contiguous(node, ne[0], ne[1], ne[2]) && is_contiguous(node->src[0], ne[0], ne[1], ne[2]) &&
           is_contiguous(node->src[1], 1, ne[1], ne[2]);
}

/* Whether `view` has the product's row with this number, for every token. */
static bool is_term(const Tensor *view, const Tensor *product, size_t row) {
    return view->type == TYPE_F32 && view->data == (char *)product->data + row * product->nb[1] &&
           view->ne[0] == product->ne[0] && view->ne[1] == product->ne[2] && view->ne[2] * view->ne[3] == 1 &&
           view->nb[0] == sizeof(float) && view->nb[1] == product->nb[2];
}

static bool overlap(const Tensor *a, const Tensor *b) {
    return (char *)a->data < (char *)b->data + b->nb[2] * (size_t)b->ne[2] &&
           (char *)b->data < (char *)a->data + a->nb[2] * (size_t)a->ne[2];
}

/* Each addition must write over the one before, so that no other node can read a partial sum. The total is
 * written early, and so must not lie where ggml had the product's sources. */
static bool add_up_rows(const Ggml *ggml, Tensor *const *additions, const Tensor *product) {
    const Tensor *first = additions[0];

    for (size_t i = 0; i + 1 < (size_t)product->ne[1]; i++) {
        const Tensor *node = additions[i];

        if (!ggml_computes(ggml, node, ggml->op_add) || node->data != first->data ||
            !is_contiguous(node, product->ne[0], product->ne[2], 1) ||
            !is_term(node->src[1], product, i + 1) ||
            !(i ? node->src[0] == additions[i - 1] : is_term(node->src[0], product, 0)))
            return false;
    }
    return !overlap(first, product) && !overlap(first, product->src[0]) && !overlap(first, product->src[1]);
}

void expert_sums_attach(Replacements *replacements, const Ggml *ggml, const Graph *graph) {
    Tensor **end = graph->nodes + graph->n_nodes;

    for (Tensor **product = graph->nodes; product < end; product++) {
        if (!weighs_rows(ggml, *product))
            continue;

        Tensor **additions = product + 1;
        int64_t n_additions = (*product)->ne[1] - 1;
        while (additions < end && (*additions)->op == ggml->op_view)
            additions++;
        if (end - additions < n_additions || !add_up_rows(ggml, additions, *product))
            continue;
        replace_node(replacements, ggml, *product, on_every_thread, additions[0]->data);
        for (int64_t i = 0; i < n_additions; i++)
            replace_node(replacements, ggml, additions[i], NULL, NULL);
    }
}
