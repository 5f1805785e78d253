#include "client/llama/graph.h"

#include "base/error.h"
#include "client/llama/decode.h"
#include "client/llama/dense.h"
#include "client/llama/notice.h"
#include "client/llama/prefill.h"
#include "client/llama/registry.h"

static atomic_bool copied_experts;

static bool multiplies_experts(const Ggml *ggml, const Tensor *node) {
    return node->op == ggml->op_mul_mat_id && (node->flags & ggml->compute_flag) == ggml->compute_flag &&
           node->ne[0] && node->ne[1] && node->ne[2];
}

static bool has_usual_form(const Tensor *node, const MappedTensor *mapped) {
    const Tensor *weights = node->src[0], *input = node->src[1];
    uint32_t n_experts = expertd_catalog_n_experts(mapped->model->sessions.catalog, mapped->group);
    size_t slice_size = weights->nb[1] * (size_t)weights->ne[1];

    return weights->ne[2] == n_experts && weights->nb[2] == slice_size &&
           slice_size == mapped->size / n_experts && (input->ne[1] == 1 || input->ne[1] == node->ne[1]) &&
           node->type == TYPE_F32 && !node->src[3];
}

/* NULL for a node that ggml must compute by itself. That is always right, because the file stays mapped. */
static const MappedTensor *paged_weights(const Tensor *node, const PagedModel *model) {
    const Tensor *weights = node->src[0];
    const MappedTensor *mapped = registry_find(weights->data);

    if (mapped && mapped->experts && (!model || mapped->model == model) && has_usual_form(node, mapped))
        return mapped;
    if (mapped && weights->ne[2] > 1)
        NOTICE_ONCE("not paging %s: this llama.cpp uses it in a way that expertd does not know",
                    weights->name);
    else if (gguf_is_experts(weights->name, (uint64_t)weights->ne[2], (uint64_t)weights->ne[3]) &&
             !atomic_exchange(&copied_experts, true)) {
        notice("not paging %s: it was copied into private memory; load the model with mmap, the default",
               weights->name);
        notice_run_stats()->explained = true;
    }
    return NULL;
}

static bool shares_routing(const Product *opener, const Product *product) {
    if (opener->group != product->group || opener->node->src[2] != product->node->src[2])
        return false;
    for (; opener < product; opener++)
        if (opener->part == product->part)
            return false;
    return true;
}

/* `products` has room for every MUL_MAT_ID. */
static size_t list_products(Call *call, const PagedModel *model, Product *products) {
    const Graph *graph = call->runner.graph;
    Product *product = products, *opener = NULL;

    for (int i = 0; i < graph->n_nodes; i++) {
        Tensor *node = graph->nodes[i];
        const MappedTensor *mapped =
            multiplies_experts(call->runner.ggml, node) ? paged_weights(node, model) : NULL;

        if (!mapped)
            continue;
        *product = (Product){
            .call = call, .node = node, .position = i, .group = mapped->group, .part = mapped->part};
        product->kernel = kernels_get(&call->session->kernels, &call->runner, node);
        if (!opener || !shares_routing(opener, product))
            opener = product;
        opener->n_opens++;
        product++;
    }
    return (size_t)(product - products);
}

/* A bound on the rows of any one expert, before the router has run. */
static int64_t most_rows_possible(const Ggml *ggml, const Tensor *ids) {
    const char *maker = ggml->op_name((ids->view_src ? ids->view_src : ids)->op);
    bool distinct = strcmp(maker, "ARGSORT") == 0 || strcmp(maker, "TOP_K") == 0;

    return ids->ne[1] * (distinct ? 1 : ids->ne[0]);
}

typedef struct {
    Call *call;
    int next; /* the first node that has not run */
    int status;
} Progress;

static bool run_until(Progress *progress, int position) {
    Call *call = progress->call;

    if (progress->status == STATUS_SUCCESS && !call->failed)
        progress->status =
            runner_run(&call->runner, call->runner.graph->nodes + progress->next, position - progress->next);
    progress->next = position;
    return progress->status == STATUS_SUCCESS && !call->failed;
}

/* The graph is cut only where the path depends on the routing, or is prefill. */
static int compute_products(Call *call, Product *products, size_t n_products) {
    const Routing *routing = &call->session->routing;
    Progress progress = {.call = call};
    bool routed = false;

    for (Product *product = products; product < products + n_products; product++) {
        const Tensor *ids = product->node->src[2];
        uint32_t limit = product->kernel.most_dot_rows;

        routed &= !product->n_opens;
        if (!routed && most_rows_possible(call->runner.ggml, ids) > limit) {
            if (!run_until(&progress, product->position) || !product_request(product))
                break;
            routed = true;
        }
        if (!routed || (routing->n_tokens <= limit && routing->most_rows <= limit)) {
            decode_attach(product);
            continue;
        }
        if (!run_until(&progress, product->position))
            break;
        progress.status = prefill_compute(product);
        progress.next++;
    }
    run_until(&progress, call->runner.graph->n_nodes);
    for (size_t i = 0; i < n_products; i++)
        decode_detach(&products[i]);
    return progress.status;
}

static int compute_paged(Call *call, PagedModel *model, size_t most_products) {
    /* Before as well as after, since reading the mapping of a truncated file would be fatal. */
    if (expertd_catalog_check(model->sessions.catalog) < 0 ||
        session_borrow(&model->sessions, &call->session) < 0) {
        call_fail(call);
        return STATUS_FAILED;
    }

    dense_keep(call->runner.ggml, call->runner.graph, call->session);

    Product *products = scratch_reserve(&call->session->nodes, most_products * sizeof(Product));
    int status = STATUS_FAILED;
    if (products) {
        status = compute_products(call, products, list_products(call, model, products));
    } else {
        error_describe("out of memory");
        call_fail(call);
    }
    session_give_back(&model->sessions, call->session);
    if (expertd_catalog_check(model->sessions.catalog) < 0)
        call_fail(call);
    return status;
}

int graph_compute(const Ggml *ggml, void *backend, Graph *graph) {
    const MappedTensor *first = NULL;
    size_t most_products = 0;

    for (int i = 0; i < graph->n_nodes; i++)
        if (multiplies_experts(ggml, graph->nodes[i])) {
            first = first ? first : paged_weights(graph->nodes[i], NULL);
            most_products++;
        }
    if (!first)
        return most_products && copied_experts && notice_run_stats()->strict && !notice_run_stats()->mapped
                   ? STATUS_FAILED
                   : ggml->compute(backend, graph);

    Call call = {.runner = {ggml, backend, graph}};
    int status = compute_paged(&call, first->model, most_products);
    if (!call.failed)
        return status;
    notice("%s", call.cause);
    return STATUS_FAILED;
}
