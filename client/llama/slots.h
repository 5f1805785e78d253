/* Where ggml keeps the function pointers that paging replaces.
 *
 * A device, a backend and a buffer type each begin with a table, whose order changes between builds. So each
 * public wrapper is called on a fake object, whose every word is a stub that records its own position. */
#pragma once

#include "client/llama/symbols.h"

typedef enum {
    SLOT_GET_MEMORY,
    SLOT_GET_PROPS,
    SLOT_INIT_BACKEND,
    SLOT_SUPPORTS_OP,
    SLOT_OFFLOAD_OP,
    N_DEVICE_SLOTS,
    SLOT_GRAPH_COMPUTE = N_DEVICE_SLOTS, /* of a backend */
    SLOT_ALLOC_BUFFER,                   /* of a buffer type */
    N_SLOTS
} Slot;

typedef struct {
    int words[N_SLOTS]; /* from the start of the object */
} Slots;

/* Returns -ENOENT if a wrapper is missing, and -ENOTSUP if one does not go through a table. */
int slots_learn(Slots *slots, const Library *library);

static inline void **slot_in(const Slots *slots, void *object, Slot slot) {
    return (void **)object + slots->words[slot];
}
