/* A ring of memory that a GPU reads by itself. Uploads go through it because pinning the arena would keep the
 * arena from shrinking, and because a slice may be replaced while the GPU is still to read it.
 *
 * The ring has a few segments. One is filled while the GPU takes the others, and an event marks the end of
 * each.
 */
#pragma once

#include "client/llama/upload/gpu.h"

#define N_SEGMENTS 4

/* It must be zeroed, and `gpu` set. Its memory is allocated at the first use. */
typedef struct {
    Gpu gpu;
    void *buffer;
    char *memory;
    void *events[N_SEGMENTS]; /* NULL if the device has none */
    bool is_in_flight[N_SEGMENTS];
    size_t segment, filled;

    /* The segment's last `size` bytes are not sent yet, since the next ones may continue them. */
    struct {
        Tensor *to;
        size_t offset, size;
    } unsent;
} Staging;

/* Returns room for `*size` bytes or fewer, and sets `*size` to that number. NULL when out of memory. */
char *staging_reserve(Staging *staging, size_t *size);
/* The reserved bytes are right, and belong at `offset` of `to`. Without this call they are discarded. */
void staging_commit(Staging *staging, Tensor *to, size_t offset, size_t size);
/* Hands all committed bytes to the backend. */
void staging_send(Staging *staging);
void staging_deinit(Staging *staging);
