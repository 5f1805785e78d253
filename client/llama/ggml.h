/* A copy of ggml in this process. Nothing is linked: a host may load ggml late, privately, or twice. */
#pragma once

#include "client/llama/ggml_abi.h"

typedef struct Ggml Ggml;
struct Ggml {
    /* These are the functions that the hooks replace. */
    int (*compute)(void *backend, Graph *graph);
    bool (*supports_op)(void *device, const Tensor *node);
    bool (*offload_op)(void *backend, const Tensor *node);
    void (*device_memory)(void *device, size_t *free, size_t *total);

    /* The rest is valid only if `mismatch` is NULL. */
    const char *mismatch;
    bool self_bound; /* its scheduler calls its own compute function, past the hook */
    void *(*backend_device)(void *backend);
    int (*device_type)(void *device);
    void *(*device_registry)(void *device);
    void *(*registry_function)(void *registry, const char *name);
    bool (*buffer_is_host)(void *buffer);
    const char *(*op_name)(int op);
    size_t (*row_size)(int type, int64_t n);
    size_t (*type_size)(int type);
    int op_get_rows, op_mul_mat_id, op_custom;
    int32_t compute_flag; /* 0 in builds that compute every node */

    Ggml *next;
};

typedef const CpuTraits *(*TraitsOf)(int type);

const Ggml *ggml_called_from(const void *caller);

bool ggml_is_cpu(const Ggml *ggml, void *backend);
/* Returns the traits of the CPU variant behind `backend`, or NULL if it hides them. */
TraitsOf ggml_cpu_traits(const Ggml *ggml, void *backend);

/* Makes `node` call `function` on every thread. */
void ggml_make_custom(const Ggml *ggml, Tensor *node, CustomFunction function, void *userdata);
/* A contiguous tensor over `data`. */
Tensor ggml_tensor_over(const Ggml *ggml, int type, int64_t ne0, int64_t ne1, int64_t ne2, const void *data);
