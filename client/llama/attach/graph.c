#include "client/llama/attach/graph.h"

#include <errno.h>

#include "base/clock.h"
#include "base/error.h"
#include "client/llama/compute/attention.h"
#include "client/llama/compute/dense_matmul.h"
#include "client/llama/compute/expert_matmul.h"
#include "client/llama/compute/expert_sums.h"
#include "client/llama/model/dense.h"
#include "client/llama/model/loading.h"
#include "client/llama/model/token.h"
#include "client/llama/notice.h"

/* With a thread too many, a graph can take a hundred times as long. So it runs in sections, and only one is
 * lost when another program starts. Each wakes ggml's threads anew. */
#define GRAPH_SECTIONS 8

static _Thread_local Router on_gpu;

void graph_note_gpu(const Ggml *ggml, const Graph *graph) {
    for (int i = registry_is_empty() ? 0 : graph->n_nodes; i-- > 0;)
        if (router_sorts(ggml, graph->nodes[i])) {
            on_gpu = router_find(ggml, graph->nodes[i]);
            return;
        }
}

/* Tells lookahead of a layer's parts and router. `first` is the first matmul that uses its routing. */
static void learn_layer(const PagedModel *model, const PagedMatmul *first) {
    const Ggml *ggml = first->run->runner.ggml;
    const Tensor *node = first->node, *ids = node->src[2];
    Lookahead *lookahead = &first->run->session->lookahead;
    LayerRecord *layer = &lookahead->layers[first->group];

    layer->group = first->group;
    layer->n_parts = first->n_sharing;
    for (uint32_t i = 0; i < layer->n_parts; i++)
        layer->parts[i] = first[i].part;
    /* A warm-up may choose every expert, so this is not settled by the first graph. */
    layer->top_k = (uint32_t)node->ne[1];
    /* A large batch may use copies of the router's weights. */
    if (layer->is_searched || node->ne[2] > MOST_SMALL_BATCH_TOKENS)
        return;
    layer->is_searched = true;
    if (!lookahead_is_enabled())
        return;

    Router router = ids->src[0] ? router_find(ggml, ids) : on_gpu;
    if (router.n_experts == node->src[0]->ne[2] && lookahead_can_apply(ggml, &router, node->src[1]) &&
        router_bind(&router, registry_find_named, model))
        layer->router = router;
    lookahead->n_routers += layer->router.n_experts > 0;
    notice_run_stats()->n_layers = ++lookahead->n_searched;
    notice_run_stats()->n_routers = lookahead->n_routers;
}

static bool multiplies_experts(const Ggml *ggml, const Tensor *node) {
    return ggml_computes(ggml, node, ggml->op_mul_mat_id) && node->ne[0] && node->ne[1] && node->ne[2];
}

static bool has_usual_form(const Tensor *node, const MappedTensor *mapped) {
    const Tensor *weights = node->src[0], *input = node->src[1];
    uint32_t n_experts = expertd_catalog_n_experts(mapped->model->sessions.catalog, mapped->group);
    size_t slice_size = weights->nb[1] * (size_t)weights->ne[1];

    return weights->ne[2] == n_experts && weights->nb[2] == slice_size &&
           slice_size == mapped->size / n_experts && (input->ne[1] == 1 || input->ne[1] == node->ne[1]) &&
           node->type == TYPE_F32 && !node->src[3];
}

/* Returns NULL for a node that ggml must compute by itself. That is safe, because the file stays mapped. */
static const MappedTensor *paged_weights(const Tensor *node, const PagedModel *model) {
    const Tensor *weights = node->src[0];
    const MappedTensor *mapped = registry_find(weights->data);

    if (mapped && mapped->kind == TENSOR_EXPERTS && (!model || mapped->model == model) &&
        has_usual_form(node, mapped))
        return mapped;
    if (mapped && weights->ne[2] > 1)
        TROUBLE_ONCE("not paging %s: this llama.cpp uses it in a way that expertd does not know",
                     weights->name);
    return NULL;
}

/* The loader's buffers show most copies, but not those of a model that is mapped only for a lazy table. */
static bool admit_if_copied(const Tensor *weights) {
    return !gguf_is_experts(weights->name, (uint64_t)weights->ne[2], (uint64_t)weights->ne[3]) ||
           notice_has_declined() || registry_find(weights->data) || loading_admit_copy(weights->name);
}

static bool shares_routing(const PagedMatmul *first, const PagedMatmul *matmul) {
    if (first->group != matmul->group || first->node->src[2] != matmul->node->src[2])
        return false;
    for (; first < matmul; first++)
        if (first->part == matmul->part)
            return false;
    return true;
}

/* `matmuls` has room for every MUL_MAT_ID. */
static size_t list_matmuls(GraphRun *run, const PagedModel *model, PagedMatmul *matmuls) {
    const Graph *graph = run->runner.graph;
    PagedMatmul *matmul = matmuls, *first = NULL;

    for (int i = 0; i < graph->n_nodes; i++) {
        Tensor *node = graph->nodes[i];
        const MappedTensor *mapped =
            multiplies_experts(run->runner.ggml, node) ? paged_weights(node, model) : NULL;

        if (!mapped)
            continue;
        *matmul = (PagedMatmul){
            .run = run, .node = node, .position = i, .group = mapped->group, .part = mapped->part};
        matmul->kernel = kernels_get(&run->session->kernels, &run->runner, node);
        if (!first || !shares_routing(first, matmul))
            first = matmul;
        first->n_sharing++;
        first->looks_ahead = true;
        matmul++;
    }
    return (size_t)(matmul - matmuls);
}

/* Returns the most rows that any one expert can get, which is known before the router has run. */
static int64_t most_rows_possible(const Ggml *ggml, const Tensor *ids) {
    return ids->ne[1] * (router_sorts(ggml, ids->view_src ? ids->view_src : ids) ? 1 : ids->ne[0]);
}

typedef struct {
    GraphRun *run;
    int next; /* the first node that has not run */
    int status;
} GraphCursor;

static bool run_until(GraphCursor *cursor, int position) {
    GraphRun *run = cursor->run;

    if (cursor->status == STATUS_SUCCESS && !run->error)
        cursor->status =
            runner_run(&run->runner, run->runner.graph->nodes + cursor->next, position - cursor->next);
    cursor->next = position;
    return cursor->status == STATUS_SUCCESS && !run->error;
}

/* The graph is cut before a matmul that takes the gathered path, before one whose path cannot be chosen until
 * the router has run, and where the number of threads may change. */
static int compute_matmuls(GraphRun *run, PagedMatmul *matmuls, size_t n_matmuls) {
    const Routing *routing = &run->session->routing;
    GraphCursor cursor = {.run = run};
    size_t per_section = run->session->threads.suits_graph ? n_matmuls / GRAPH_SECTIONS + 1 : n_matmuls;
    bool routed = false;

    for (PagedMatmul *matmul = matmuls; matmul < matmuls + n_matmuls; matmul++) {
        const Tensor *ids = matmul->node->src[2];
        uint32_t limit = kernel_most_chunk_rows(&matmul->kernel);

        if ((size_t)(matmul - matmuls) % per_section == per_section - 1 && matmul + 1 < matmuls + n_matmuls) {
            if (!run_until(&cursor, matmul->position))
                break;
            threads_review(&run->session->threads, &run->runner);
        }
        routed &= !matmul->n_sharing;
        if (!routed && most_rows_possible(run->runner.ggml, ids) > limit) {
            if (!run_until(&cursor, matmul->position) || !matmul_request(matmul))
                break;
            routed = true;
        }
        if (!routed || (routing->n_tokens <= limit && routing->most_rows <= limit)) {
            matmul_attach_direct(matmul);
            continue;
        }
        if (!run_until(&cursor, matmul->position))
            break;
        cursor.status = matmul_compute_gathered(matmul);
        cursor.next++;
    }
    run_until(&cursor, run->runner.graph->n_nodes);
    return cursor.status;
}

static bool is_in_file(const Tensor *weights) {
    return registry_find(weights->data);
}

static int compute_with_session(GraphRun *run, PagedModel *model, size_t most_matmuls) {
    PagedMatmul *matmuls = scratch_reserve(&run->session->matmuls, most_matmuls * sizeof(PagedMatmul));

    if (!matmuls || !replacements_begin(&run->session->replacements, run->runner.graph)) {
        graph_run_fail(run, fail_no_memory());
        return STATUS_FAILED;
    }

    size_t n_matmuls = list_matmuls(run, model, matmuls);
    /* This comes first, since a router may be among the nodes that are about to be replaced. */
    for (const PagedMatmul *first = matmuls; first < matmuls + n_matmuls; first += first->n_sharing)
        learn_layer(model, first);
    dense_matmuls_attach(run->session, &run->runner, is_in_file);
    attention_nodes_attach(&run->session->attention, &run->session->replacements, &run->runner);
    if (kernel_allowed_isa())
        expert_sums_attach(&run->session->replacements, run->runner.ggml, run->runner.graph);

    int status = compute_matmuls(run, matmuls, n_matmuls);
    replacements_undo(&run->session->replacements);
    return status;
}

static int compute_paged(GraphRun *run, const MappedTensor *first, size_t most_matmuls, uint32_t n_tokens) {
    int r = token_session(first, &run->session);

    if (r == -EBADF) {
        TROUBLE_ONCE("no longer paging: %s", error_text());
        return run->runner.ggml->compute(run->runner.backend, run->runner.graph);
    }
    if (r < 0) {
        graph_run_fail(run, r);
        return STATUS_FAILED;
    }

    Session *session = run->session;
    uint64_t start = now_ns();
    threads_begin_graph(&session->threads, &run->runner, session->hashes.token, n_tokens);

    int status = compute_with_session(run, first->model, most_matmuls);
    threads_end_graph(&session->threads, now_ns() - start);
    if (run->n_threads)
        expertd_set_threads(session->client, (uint32_t)run->n_threads);
    expertd_set_cores(session->client, (uint32_t)session->threads.most, session->threads.busy_cores);
    session_end_request(session);
    return status;
}

int graph_compute(const Ggml *ggml, void *backend, Graph *graph) {
    const MappedTensor *first = NULL;
    size_t most_matmuls = 0;
    int64_t n_tokens = 0;

    dense_prepare(ggml, graph);
    for (int i = 0; i < graph->n_nodes; i++)
        if (multiplies_experts(ggml, graph->nodes[i])) {
            first = first ? first : paged_weights(graph->nodes[i], NULL);
            if (!first && !admit_if_copied(graph->nodes[i]->src[0]))
                return STATUS_FAILED;
            most_matmuls++;
            n_tokens = MAX(n_tokens, graph->nodes[i]->ne[2]);
        }
    if (!first)
        return ggml->compute(backend, graph);

    Lanes lanes = {0};
    GraphRun run = {.runner = {ggml, backend, graph, &lanes}};
    int status = compute_paged(&run, first, most_matmuls, (uint32_t)n_tokens);
    if (!run.error)
        return status;
    notice_trouble("%s", run.cause);
    return STATUS_FAILED;
}
