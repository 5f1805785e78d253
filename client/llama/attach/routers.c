#include "client/llama/attach/routers.h"

#include "client/llama/notice.h"

static _Thread_local Router on_gpu;

void routers_note_gpu_graph(const Ggml *ggml, const Graph *graph) {
    for (int i = registry_is_empty() ? 0 : graph->n_nodes; i-- > 0;)
        if (router_sorts(ggml, graph->nodes[i])) {
            on_gpu = router_find(ggml, graph->nodes[i]);
            return;
        }
}

static void search(const PagedModel *model, const PagedMatmul *opener, Layer *layer) {
    const Ggml *ggml = opener->run->runner.ggml;
    const Tensor *node = opener->node, *ids = node->src[2];
    Router router = ids->src[0] ? router_find(ggml, ids) : on_gpu;

    if (router.n_experts == node->src[0]->ne[2] && lookahead_can_apply(ggml, &router, node->src[1]) &&
        router_bind(&router, registry_find_named, model))
        layer->router = router;
}

static void report(const Layers *layers) {
    uint32_t n_layers = 0, n_routers = 0;

    for (const Layer *layer = layers->by_group; layer < layers->by_group + layers->n_groups; layer++) {
        n_layers += layer->is_searched;
        n_routers += layer->router.n_experts > 0;
    }
    notice_run_stats()->n_layers = n_layers;
    notice_run_stats()->n_routers = n_routers;
}

void routers_learn(const PagedModel *model, const PagedMatmul *matmuls, size_t n_matmuls) {
    for (const PagedMatmul *opener = matmuls; opener < matmuls + n_matmuls; opener += opener->n_opens) {
        const Layers *layers = &opener->run->session->layers;
        Layer *layer = &layers->by_group[opener->group];
        const Tensor *node = opener->node;

        layer->group = opener->group;
        layer->n_parts = opener->n_opens;
        for (uint32_t i = 0; i < layer->n_parts; i++)
            layer->parts[i] = opener[i].part;
        /* A warm-up may choose every expert, so this is not settled by the first graph. */
        layer->top_k = (uint32_t)node->ne[1];
        /* A large batch may use copies of the router's weights. */
        if (layer->is_searched || node->ne[2] > MOST_LOOKAHEAD_TOKENS)
            continue;
        layer->is_searched = true;
        if (lookahead_is_enabled()) {
            search(model, opener, layer);
            report(layers);
        }
    }
}
