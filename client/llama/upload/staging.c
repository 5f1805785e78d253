#include "client/llama/upload/staging.h"

#include "base/macros.h"

/* A PCIe link needs over 100 microseconds for this, which is far more than a transfer takes to start. */
#define SEGMENT_BYTES (4 * MIB)

static bool allocate(Staging *staging) {
    const Gpu *gpu = &staging->gpu;
    const TransferFunctions *ggml = &gpu->ggml->transfer;
    void *type = gpu->ggml->device_host_buffer_type(gpu->device);

    staging->buffer = ggml->buffer_new(type ? type : ggml->cpu_buffer_type(), N_SEGMENTS * SEGMENT_BYTES);
    if (!staging->buffer)
        return false;
    staging->memory = ggml->buffer_base(staging->buffer);
    for (size_t i = 0; gpu->set_async && i < N_SEGMENTS; i++)
        staging->events[i] = ggml->event_new(gpu->device);
    return true;
}

static char *next_byte(const Staging *staging) {
    return staging->memory + staging->segment * SEGMENT_BYTES + staging->filled;
}

static void begin_next_segment(Staging *staging) {
    const TransferFunctions *ggml = &staging->gpu.ggml->transfer;
    size_t old = staging->segment, new = (old + 1) % N_SEGMENTS;

    staging_send(staging);
    if (staging->events[old])
        ggml->event_record(staging->events[old], staging->gpu.backend);
    staging->is_in_flight[old] = true;

    if (staging->is_in_flight[new] && staging->events[new]) {
        ggml->event_synchronize(staging->events[new]);
    } else if (staging->is_in_flight[new]) {
        gpu_synchronize(&staging->gpu);
        for (size_t i = 0; i < N_SEGMENTS; i++)
            staging->is_in_flight[i] = false;
    }
    staging->segment = new;
    staging->filled = 0;
}

char *staging_reserve(Staging *staging, size_t *size) {
    if (!staging->memory && !allocate(staging))
        return NULL;
    if (staging->filled == SEGMENT_BYTES)
        begin_next_segment(staging);
    *size = MIN(*size, SEGMENT_BYTES - staging->filled);
    return next_byte(staging);
}

void staging_commit(Staging *staging, Tensor *to, size_t offset, size_t size) {
    if (to != staging->unsent.to || offset != staging->unsent.offset + staging->unsent.size) {
        staging_send(staging);
        staging->unsent.to = to;
        staging->unsent.offset = offset;
    }
    staging->unsent.size += size;
    staging->filled += size;
}

void staging_send(Staging *staging) {
    size_t size = staging->unsent.size;

    if (size)
        gpu_set(&staging->gpu, staging->unsent.to, next_byte(staging) - size, staging->unsent.offset, size);
    staging->unsent.to = NULL;
    staging->unsent.size = 0;
}

void staging_deinit(Staging *staging) {
    const TransferFunctions *ggml = &staging->gpu.ggml->transfer;

    if (!staging->buffer)
        return;
    gpu_synchronize(&staging->gpu);
    for (size_t i = 0; i < N_SEGMENTS; i++)
        ggml->event_free(staging->events[i]);
    ggml->buffer_free(staging->buffer);
}
