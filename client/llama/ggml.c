#include "client/llama/ggml.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/llama/symbols.h"

#define COMPUTE "ggml_backend_graph_compute_async"

typedef struct CallSite CallSite;
struct CallSite {
    const void *address;
    const Ggml *ggml;
    CallSite *next;
};

/* Both lists only grow, so they are read without a lock. */
static _Atomic(CallSite *) call_sites;
static _Atomic(Ggml *) copies;

/* Stores into a function pointer of any type. A missing symbol is recorded as the mismatch. */
static void resolve(Ggml *ggml, void *library, const char *name, void *ret) {
    void *function = library ? dlsym(library, name) : NULL;

    memcpy(ret, &function, sizeof(function));
    if (!function)
        ggml->mismatch = name;
}

typedef struct {
    void *(*init)(InitParams);
    void (*free)(void *context);
    size_t (*tensor_overhead)(void);
    Tensor *(*new_tensor)(void *context, int type, int64_t, int64_t, int64_t);
    Tensor *(*set_name)(Tensor *, const char *);
    Tensor *(*get_rows)(void *context, Tensor *, Tensor *);
    Tensor *(*mul_mat_id)(void *context, Tensor *, Tensor *, Tensor *);
    Tensor *(*custom)(void *context, int type, int64_t, int64_t, int64_t, int64_t, Tensor **, int,
                      CustomFunction, int n_tasks, void *userdata);
    Graph *(*new_graph)(void *context, size_t size, bool gradients);
    void (*expand)(Graph *, Tensor *);
    Tensor **(*graph_nodes)(Graph *);
} Builders;

static void do_nothing(Tensor *node, int thread, int n_threads, void *userdata) {}

/* Builds a few nodes with the library, and reads them back through our declarations. */
static const char *learn_layout(Ggml *ggml, const Builders *build, void *context) {
    Tensor *weights = build->new_tensor(context, TYPE_F32, 32, 4, 2);
    Tensor *input = build->new_tensor(context, TYPE_F32, 32, 1, 3);
    Tensor *ids = build->new_tensor(context, TYPE_I32, 1, 3, 1);
    Tensor *node = build->set_name(build->mul_mat_id(context, weights, input, ids), "probe");

    if (node->src[0] != weights || node->src[2] != ids || node->ne[0] != 4 || weights->nb[2] != 512 ||
        ids->type != TYPE_I32 || !weights->data || strncmp(node->name, "probe", sizeof(node->name)) != 0)
        return "struct ggml_tensor";

    Tensor *custom = build->custom(context, TYPE_F32, 1, 1, 1, 1, NULL, 0, do_nothing, ALL_THREADS, ggml);
    CustomParams params;
    memcpy(&params, custom->op_params, sizeof(params));
    if (params.function != do_nothing || params.n_tasks != ALL_THREADS || params.userdata != ggml)
        return "struct ggml_custom_op_params";

    Graph *graph = build->new_graph(context, 8, false);
    build->expand(graph, node);
    if (graph->size != 8 || graph->n_nodes != 1 || graph->nodes != build->graph_nodes(graph))
        return "struct ggml_cgraph";

    ggml->op_get_rows = build->get_rows(context, input, ids)->op;
    ggml->op_mul_mat_id = node->op;
    ggml->op_custom = custom->op;
    ggml->compute_flag = node->flags;
    return NULL;
}

static void check_layout(Ggml *ggml, void *library) {
    const size_t object_header = 32;
    Builders build;

    resolve(ggml, library, "ggml_init", &build.init);
    resolve(ggml, library, "ggml_free", &build.free);
    resolve(ggml, library, "ggml_tensor_overhead", &build.tensor_overhead);
    resolve(ggml, library, "ggml_new_tensor_3d", &build.new_tensor);
    resolve(ggml, library, "ggml_set_name", &build.set_name);
    resolve(ggml, library, "ggml_get_rows", &build.get_rows);
    resolve(ggml, library, "ggml_mul_mat_id", &build.mul_mat_id);
    resolve(ggml, library, "ggml_custom_4d", &build.custom);
    resolve(ggml, library, "ggml_new_graph_custom", &build.new_graph);
    resolve(ggml, library, "ggml_build_forward_expand", &build.expand);
    resolve(ggml, library, "ggml_graph_nodes", &build.graph_nodes);
    if (!ggml->mismatch && build.tensor_overhead() != sizeof(Tensor) + object_header)
        ggml->mismatch = "struct ggml_tensor";
    if (ggml->mismatch)
        return;

    void *context = build.init((InitParams){.mem_size = 64 * KIB});
    ggml->mismatch = context ? learn_layout(ggml, &build, context) : "ggml_init";
    build.free(context);
}

static void *allocate_or_abort(size_t size) {
    void *memory = calloc(1, size);

    if (!memory)
        abort();
    return memory;
}

static const Ggml *copy_called_from(const void *caller) {
    void *compute = original_function(COMPUTE, caller), *library = library_holding(compute);

    for (const Ggml *known = copies; known; known = known->next)
        if ((void *)known->compute == compute)
            return known;

    Ggml *ggml = allocate_or_abort(sizeof(*ggml));
    ggml->compute = compute;
    ggml->supports_op = original_function("ggml_backend_dev_supports_op", caller);
    ggml->offload_op = original_function("ggml_backend_offload_op", caller);
    ggml->device_memory = original_function("ggml_backend_dev_memory", caller);
    ggml->self_bound = !library_imports(library, COMPUTE);
    resolve(ggml, library, "ggml_backend_get_device", &ggml->backend_device);
    resolve(ggml, library, "ggml_backend_dev_type", &ggml->device_type);
    resolve(ggml, library, "ggml_backend_dev_backend_reg", &ggml->device_registry);
    resolve(ggml, library, "ggml_backend_reg_get_proc_address", &ggml->registry_function);
    resolve(ggml, library, "ggml_backend_buffer_is_host", &ggml->buffer_is_host);
    resolve(ggml, library, "ggml_op_name", &ggml->op_name);
    resolve(ggml, library, "ggml_row_size", &ggml->row_size);
    resolve(ggml, library, "ggml_type_size", &ggml->type_size);
    check_layout(ggml, library);

    ggml->next = copies;
    while (!atomic_compare_exchange_weak(&copies, &ggml->next, ggml))
        continue;
    return ggml;
}

const Ggml *ggml_called_from(const void *caller) {
    for (const CallSite *site = call_sites; site; site = site->next)
        if (site->address == caller)
            return site->ggml;

    CallSite *site = allocate_or_abort(sizeof(*site));
    *site = (CallSite){caller, copy_called_from(caller), call_sites};
    while (!atomic_compare_exchange_weak(&call_sites, &site->next, site))
        continue;
    return site->ggml;
}

bool ggml_is_cpu(const Ggml *ggml, void *backend) {
    void *device = ggml->backend_device(backend);

    return device && ggml->device_type(device) == DEVICE_CPU;
}

TraitsOf ggml_cpu_traits(const Ggml *ggml, void *backend) {
    void *registry = ggml->device_registry(ggml->backend_device(backend));
    void *library = library_holding(ggml->registry_function(registry, "ggml_backend_set_n_threads"));

    return library ? dlsym(library, "ggml_get_type_traits_cpu") : NULL;
}

void ggml_make_custom(const Ggml *ggml, Tensor *node, CustomFunction function, void *userdata) {
    CustomParams params = {function, ALL_THREADS, userdata};

    node->op = ggml->op_custom;
    memcpy(node->op_params, &params, sizeof(params));
}

Tensor ggml_tensor_over(const Ggml *ggml, int type, int64_t ne0, int64_t ne1, int64_t ne2, const void *data) {
    size_t row = ggml->row_size(type, ne0), plane = row * (size_t)ne1;

    return (Tensor){
        .type = type,
        .ne = {ne0, ne1, ne2, 1},
        .nb = {ggml->type_size(type), row, plane, plane * (size_t)ne2},
        .flags = ggml->compute_flag,
        .data = (void *)data,
    };
}
