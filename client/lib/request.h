/* A client's one request, a stage (one part of every expert) at a time.
 *
 * A slice is first tried straight from the directory, with no lease. If it is found overwritten, it is tried
 * again only once the daemon has confirmed the lease. After a second failure it is read from the file. */
#pragma once

#include "client/lib/catalog.h"

typedef enum { WANTED_PENDING, WANTED_HELD, WANTED_HELD_PRIVATELY, WANTED_DONE } WantedState;

typedef struct {
    WantedState state;
    unsigned failures;
    uint64_t generation;
} WantedSlice;

typedef struct {
    expertd_model *model; /* NULL when there is no request */
    uint32_t group, n_tokens;
    uint32_t parts[MAX_PARTS], n_parts;
    uint32_t *experts, *uses, n_experts; /* `uses` is NULL if none were given */

    uint32_t stage;
    WantedSlice *wanted; /* of this stage, by expert */
    uint32_t n_held, n_done;
    uint32_t *released, n_released; /* of this stage, and not yet told to the daemon */
    uint64_t untold_bytes;

    bool sent;     /* the daemon has the request */
    bool large;    /* so it should hear of releases without delay */
    bool leased;   /* it has confirmed this stage's leases */
    bool unserved; /* it cannot help with this request */

    uint32_t *numbers; /* backs experts, uses and released */
    char *buffer;      /* for the one private slice */
    size_t numbers_capacity, wanted_capacity, buffer_size;
} ActiveRequest;

void request_deinit(ActiveRequest *request);
