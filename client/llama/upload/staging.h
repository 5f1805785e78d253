/* A ring of memory that a GPU reads by itself. Uploads go through it because pinning the arena would keep the
 * arena from shrinking, and because a slice may be replaced while the GPU is still to read it.
 *
 * The ring has a few segments. One is filled while the GPU takes the others, and an event marks the end of
 * each. One core copies far more slowly than a GPU's link, so several share the filling. A ring belongs to
 * one backend. */
#pragma once

#include "base/pool.h"
#include "client/llama/ggml.h"

/* A backend other than the CPU's, with the functions that it had before expertd replaced them. */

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

/* Two segments would overlap filling and sending. The others even out slices that arrive in bursts. */
#define N_SEGMENTS 4
/* A segment has far fewer whole chunks. Many small ones are only sent sooner. */
#define MOST_CHUNKS 256

/* Bytes on their way to a GPU. */
typedef struct {
    const char *from; /* NULL for zeros */
    Tensor *to;
    size_t offset, size;
    const void *owner; /* of the bytes at `from`, or NULL if they cannot change */
} GpuWrite;

/* It must be zeroed, and its first four fields set. The rest is made at the first use. */
typedef struct {
    Gpu gpu;
    /* It is asked after an owner's bytes have been copied. If they may have changed, they are not sent. */
    bool (*is_intact)(const void *userdata, const void *owner);
    const void *userdata;
    unsigned n_threads;

    Pool *pool;
    void *buffer;
    char *memory;
    void *events[N_SEGMENTS]; /* NULL if the device has none */
    bool is_in_flight[N_SEGMENTS];
    size_t segment, filled;

    /* These have room in the segment, but are not copied yet. */
    struct StagedChunk {
        GpuWrite write;
        char *room;
    } chunks[MOST_CHUNKS];
    size_t n_chunks;
} Staging;

/* Returns a negative errno. After a success, further calls do nothing. */
int staging_prepare(Staging *staging);
/* The source must stay readable until staging_send(). */
void staging_add(Staging *staging, GpuWrite write);
/* Copies all that was added, and hands it to the backend. */
void staging_send(Staging *staging);
void staging_deinit(Staging *staging);
