/* A copy of ggml in this process. Nothing is linked, since a host may load ggml late, privately or twice.
 *
 * All that varies between builds is learnt from the live library before anything in it is changed, so a build
 * that expertd does not know is left as it was. Each device keeps what was learnt. */
#pragma once

#include "base/macros.h"
#include "client/llama/ggml_abi.h"
#include "client/llama/symbols.h"

/* The threads of a custom op take work in chunks of about this size. A chunk must take far longer to compute
 * than to claim, and its weights must stay in a core's cache. */
#define CHUNK_BYTES (64 * KIB)

/* The function pointers that paging replaces, in the table atop each device, buffer type and backend. */
typedef enum {
    METHOD_GET_MEMORY,
    METHOD_GET_PROPS,
    METHOD_INIT_BACKEND,
    METHOD_HOST_BUFFER_TYPE,
    METHOD_SUPPORTS_OP,
    METHOD_OFFLOAD_OP,
    METHOD_ALLOC_BUFFER,  /* of a buffer type */
    METHOD_GRAPH_COMPUTE, /* This and the rest are a backend's. */
    METHOD_FREE,
    METHOD_SET_ASYNC,
    METHOD_COPY_ASYNC,
    METHOD_SYNCHRONIZE,
    N_METHODS
} Method;

#define TRAITS_FUNCTION "ggml_get_type_traits_cpu"

/* Only uploads to a GPU need these. */
typedef struct {
    size_t (*n_bytes)(const Tensor *tensor);
    void (*set)(Tensor *to, const void *data, size_t offset, size_t size);
    void *(*cpu_buffer_type)(void);
    void *(*buffer_new)(void *buffer_type, size_t size);
    void *(*buffer_base)(void *buffer);
    int (*buffer_usage)(void *buffer);
    void (*buffer_free)(void *buffer);
    void *(*event_new)(void *device); /* NULL if the device has no events */
    void (*event_record)(void *event, void *backend);
    void (*event_synchronize)(void *event);
    void (*event_free)(void *event);
} TransferFunctions;

typedef struct {
    int method_at[N_METHODS]; /* in words from the start of the object */
    int (*device_type)(void *device);
    void *(*device_buffer_type)(void *device);
    void *(*device_host_buffer_type)(void *device);
    void (*device_props)(void *device, void *props);
    bool (*buffer_is_host)(void *buffer);
    const char *(*op_name)(int op);
    const char *(*op_description)(const Tensor *node); /* It names unary ops too, and may be NULL. */
    void *(*device_registry)(void *device);            /* This and the next may be NULL. */
    void *(*registry_function)(void *registry, const char *name);
    size_t (*row_size)(int type, int64_t n);
    size_t (*type_size)(int type);
    int op_add, op_mul, op_view, op_get_rows, op_mul_mat, op_mul_mat_id, op_attention, op_custom;
    int32_t compute_flag; /* 0 in builds that compute every node */
    bool has_graph_uid;
    bool can_upload; /* `transfer` and the methods of GPUs' backends are known. */
    TransferFunctions transfer;

    /* The rest is learnt from a CPU device, when it is attached. */
    size_t mmap_support_at; /* in a device's properties; 0 in builds that have no such flag */
    int (*compute)(void *backend, Graph *graph); /* ggml's own, which does not page */
    TraitsOf traits_of;                          /* NULL if the build hides its traits, or has others */
    int context_at; /* The word of a backend that points at its number of threads; 0 if that is not known. */
} Ggml;

/* Returns -ENOENT if a function is missing, and -ENOTSUP if something differs from ggml_abi.h. */
int ggml_learn(Ggml *ggml, const Library *library);

/* Learns `context_at` from a new backend of a CPU device. */
void ggml_learn_threads(Ggml *ggml, void *device, void *backend);

static inline void **ggml_method(const Ggml *ggml, void *object, Method method) {
    return (void **)object + ggml->method_at[method];
}

/* A CPU backend's number of threads, or NULL. ggml has a function to set it, but none to read it. */
static inline int *ggml_thread_setting(const Ggml *ggml, void *backend) {
    return ggml->context_at ? ((int **)backend)[ggml->context_at] : NULL;
}

/* Whether `node` is such an op, and is to be computed. */
static inline bool ggml_computes(const Ggml *ggml, const Tensor *node, int op) {
    return node->op == op && (node->flags & ggml->compute_flag) == ggml->compute_flag;
}

/* Makes `node` call `function` on every thread. */
static inline void ggml_make_custom(const Ggml *ggml, Tensor *node, CustomFunction function, void *userdata) {
    node->op = ggml->op_custom;
    memcpy(node->op_params, &(CustomParams){function, ALL_THREADS, userdata}, sizeof(CustomParams));
}

/* A contiguous tensor over `data`. */
Tensor ggml_tensor_over(const Ggml *ggml, int type, int64_t ne0, int64_t ne1, int64_t ne2, const void *data);
