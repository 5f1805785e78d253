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
    SLOT_HOST_BUFFER_TYPE,
    SLOT_SUPPORTS_OP,
    SLOT_OFFLOAD_OP,
    SLOT_ALLOC_BUFFER,  /* of a buffer type */
    SLOT_GRAPH_COMPUTE, /* This and the rest are a backend's. */
    SLOT_FREE,
    SLOT_SET_ASYNC,
    SLOT_COPY_ASYNC,
    SLOT_SYNCHRONIZE,
    N_SLOTS
} Slot;

typedef struct {
    int words[N_SLOTS]; /* from the start of the object */
} Slots;

/* These return -ENOENT if a wrapper is missing, and -ENOTSUP if one does not go through a table. The second
 * learns the slots from SLOT_SET_ASYNC on, which paging on the CPU can do without. */
int slots_learn(Slots *slots, const Library *library);
int slots_learn_uploads(Slots *slots, const Library *library);

static inline void **slot_in(const Slots *slots, void *object, Slot slot) {
    return (void **)object + slots->words[slot];
}
