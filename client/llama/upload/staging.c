#include "client/llama/upload/staging.h"

#include <errno.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/error.h"

/* A PCIe link needs over 100 microseconds for this, which is far more than a transfer takes to start. */
#define SEGMENT_BYTES (8 * MIB)
/* A slice that arrives alone still has a chunk for each thread. */
#define COPY_CHUNK_BYTES (128 * KIB)

int staging_prepare(Staging *staging) {
    const Gpu *gpu = &staging->gpu;
    const TransferFunctions *ggml = &gpu->ggml->transfer;
    int r = staging->pool ? 0 : pool_new("expertd-upload", staging->n_threads, &staging->pool);

    if (r < 0 || staging->buffer)
        return r;

    void *type = gpu->ggml->device_host_buffer_type(gpu->device);
    staging->buffer = ggml->buffer_new(type ? type : ggml->cpu_buffer_type(), N_SEGMENTS * SEGMENT_BYTES);
    if (!staging->buffer)
        return fail_no_memory();
    staging->memory = ggml->buffer_base(staging->buffer);
    for (size_t i = 0; gpu->set_async && i < N_SEGMENTS; i++)
        staging->events[i] = ggml->event_new(gpu->device);
    return 0;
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

void staging_add(Staging *staging, GpuWrite write) {
    while (write.size) {
        if (staging->filled == SEGMENT_BYTES)
            begin_next_segment(staging);
        else if (staging->n_chunks == MOST_CHUNKS)
            staging_send(staging);

        struct StagedChunk *chunk = &staging->chunks[staging->n_chunks++];
        size_t size = MIN(MIN(write.size, COPY_CHUNK_BYTES), SEGMENT_BYTES - staging->filled);
        *chunk =
            (struct StagedChunk){write, staging->memory + staging->segment * SEGMENT_BYTES + staging->filled};
        chunk->write.size = size;
        staging->filled += size;
        write.from = write.from ? write.from + size : NULL;
        write.offset += size;
        write.size -= size;
    }
}

/* Only the GPU reads the ring. An ordinary store would first fetch the line that it is about to replace, and
 * libc avoids that only for far larger copies. */
static void copy_past_caches(char *to, const char *from, size_t size) {
    size_t done = 0;

#ifdef __SSE2__
    done = MIN(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, done);
    while (size - done >= CACHE_LINE) {
        __builtin_prefetch(from + done + PREFETCH_DISTANCE, 0, 2);
        for (size_t i = 0; i < CACHE_LINE / sizeof(__m128i); i++, done += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

static void copy_chunk(const void *chunks, size_t index, unsigned thread) {
    const struct StagedChunk *chunk = (const struct StagedChunk *)chunks + index;

    if (chunk->write.from)
        copy_past_caches(chunk->room, chunk->write.from, chunk->write.size);
    else
        memset(chunk->room, 0, chunk->write.size);
}

static bool is_sound(const Staging *staging, const struct StagedChunk *chunk) {
    return !chunk->write.owner || staging->is_intact(staging->userdata, chunk->write.owner);
}

void staging_send(Staging *staging) {
    const struct StagedChunk *chunk = staging->chunks, *end = chunk + staging->n_chunks;

    if (chunk < end)
        pool_share(staging->pool, copy_chunk, chunk, staging->n_chunks);
    staging->n_chunks = 0;
    /* Chunks that continue each other are one transfer. */
    while (chunk < end) {
        const struct StagedChunk *first = chunk;
        size_t size = 0;

        while (chunk < end && chunk->write.to == first->write.to &&
               chunk->write.offset == first->write.offset + size && is_sound(staging, chunk))
            size += chunk++->write.size;
        if (size)
            gpu_set(&staging->gpu, first->write.to, first->room, first->write.offset, size);
        else
            chunk++;
    }
}

void staging_deinit(Staging *staging) {
    const TransferFunctions *ggml = &staging->gpu.ggml->transfer;

    pool_free(staging->pool);
    if (!staging->buffer)
        return;
    gpu_synchronize(&staging->gpu);
    for (size_t i = 0; i < N_SEGMENTS; i++)
        ggml->event_free(staging->events[i]);
    ggml->buffer_free(staging->buffer);
}
