/* Stands in for the few functions of ggml and llama.cpp through which paging attaches. */
#include "base/macros.h"
#include "client/llama/graph.h"
#include "client/llama/loading.h"
#include "client/llama/registry.h"

#define CALLER __builtin_return_address(0)

EXPORTED bool ggml_backend_dev_supports_op(void *device, const Tensor *node);
EXPORTED bool ggml_backend_offload_op(void *backend, const Tensor *node);
EXPORTED int ggml_backend_graph_compute_async(void *backend, Graph *graph);
EXPORTED void llama_set_warmup(void *context, bool warmup);

/* The loader asks this to choose each weight's buffer. The CPU's non-host buffers hold repacked copies in
 * private memory, where experts could not be paged. */
bool ggml_backend_dev_supports_op(void *device, const Tensor *node) {
    const Ggml *ggml = ggml_called_from(CALLER);

    loading_note_probe(ggml);
    if (!ggml->mismatch && node->op == ggml->op_mul_mat_id) {
        const Tensor *weights = node->src[0];

        if (!weights->data && weights->buffer && !ggml->buffer_is_host(weights->buffer) &&
            ggml->device_type(device) == DEVICE_CPU &&
            gguf_is_experts(weights->name, (uint64_t)weights->ne[2], (uint64_t)weights->ne[3]))
            return false;
    }
    return ggml->supports_op(device, node);
}

/* A GPU would copy the experts of a long batch from the mapping, through the page cache. */
bool ggml_backend_offload_op(void *backend, const Tensor *node) {
    const Ggml *ggml = ggml_called_from(CALLER);

    if (!ggml->mismatch && node->op == ggml->op_mul_mat_id && registry_find(node->src[0]->data))
        return false;
    return ggml->offload_op(backend, node);
}

int ggml_backend_graph_compute_async(void *backend, Graph *graph) {
    const Ggml *ggml = ggml_called_from(CALLER);

    if (ggml->mismatch || !ggml_is_cpu(ggml, backend))
        return ggml->compute(backend, graph);
    return graph_compute(ggml, backend, graph);
}

/* In older builds a warm-up routes to every expert, which would read the whole model. */
void llama_set_warmup(void *context, bool warmup) {
    void (*original)(void *, bool) = ggml_original("llama_set_warmup", CALLER);

    original(context, warmup && registry_is_empty());
}
