/* Stands in for the few functions of ggml and llama.cpp through which paging attaches. */
#include "base/macros.h"
#include "client/llama/attach/graph.h"
#include "client/llama/load/loading.h"
#include "client/llama/load/registry.h"
#include "client/llama/symbols.h"

#define CALLER __builtin_return_address(0)

EXPORTED bool ggml_backend_dev_supports_op(void *device, const Tensor *node);
EXPORTED void ggml_backend_dev_memory(void *device, size_t *free, size_t *total);
EXPORTED bool ggml_backend_offload_op(void *backend, const Tensor *node);
EXPORTED int ggml_backend_graph_compute_async(void *backend, Graph *graph);
EXPORTED void llama_set_warmup(void *context, bool warmup);

static bool asks_about_cpu_experts(const Ggml *ggml, void *device, const Tensor *node) {
    const Tensor *weights = !ggml->mismatch && node->op == ggml->op_mul_mat_id ? node->src[0] : NULL;

    return weights && !weights->data && weights->buffer && ggml->device_type(device) == DEVICE_CPU &&
           gguf_is_experts(weights->name, (uint64_t)weights->ne[2], (uint64_t)weights->ne[3]);
}

/* The loader asks this to choose each weight's buffer. The CPU's non-host buffers hold repacked copies in
 * private memory, where experts could not be paged. */
bool ggml_backend_dev_supports_op(void *device, const Tensor *node) {
    const Ggml *ggml = ggml_called_from(CALLER);

    loading_note_probe(ggml);
    if (!asks_about_cpu_experts(ggml, device, node))
        return ggml->supports_op(device, node);
    if (!ggml->buffer_is_host(node->src[0]->buffer))
        return false;
    /* The scheduler asks this too, but only the loader's trial nodes have no name. */
    if (!node->name[0])
        loading_note_experts(node->src[0]);
    return ggml->supports_op(device, node);
}

/* --fit compares this with the whole model's size, and would cut the context to make room for experts that
 * will never be in this process. */
void ggml_backend_dev_memory(void *device, size_t *free, size_t *total) {
    const Ggml *ggml = ggml_called_from(CALLER);

    ggml->device_memory(device, free, total);
    if (!ggml->mismatch && ggml->device_type(device) == DEVICE_CPU) {
        *free = loading_memory_to_fit(*free);
        *total = loading_memory_to_fit(*total);
    }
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
    void (*original)(void *, bool) = original_function("llama_set_warmup", CALLER);

    original(context, warmup && registry_is_empty());
}
