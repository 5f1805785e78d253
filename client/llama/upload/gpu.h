/* A backend other than the CPU's, with the functions that it had before expertd took their slots. */
#pragma once

#include "client/llama/ggml.h"

typedef struct {
    const Ggml *ggml;
    void *device, *backend;
    /* A backend that does everything at once has neither of these. */
    void (*set_async)(void *backend, Tensor *to, const void *data, size_t offset, size_t size);
    void (*synchronize)(void *backend);
} Gpu;

static inline void gpu_synchronize(const Gpu *gpu) {
    if (gpu->synchronize)
        gpu->synchronize(gpu->backend);
}

/* `data` must stay as it is until the backend has been synchronised. */
static inline void gpu_set(const Gpu *gpu, Tensor *to, const void *data, size_t offset, size_t size) {
    if (gpu->set_async) {
        gpu->set_async(gpu->backend, to, data, offset, size);
    } else {
        gpu_synchronize(gpu);
        gpu->ggml->transfer.set(to, data, offset, size);
    }
}
