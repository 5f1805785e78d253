#pragma once

#include "client/lib/connection.h"

#define N_COUNTERS (EXPERTD_PREFILL_OPS + 1)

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

struct expertd_model {
    expertd_client *client;
    LIST_ENTRY(expertd_model) in_list;
    expertd_catalog *catalog;
    Registration registration;
    unsigned refused_on; /* the serial of the connection on which the daemon refused it */
};

struct expertd_client {
    Connection connection;
    bool optional;
    LIST_HEAD(, expertd_model) models;
    ActiveRequest request;

    uint64_t counters[N_COUNTERS], reported[N_COUNTERS];

    void (*notice_handler)(const char *text, void *userdata);
    void *notice_userdata;
    bool warned;
};

/* Reconnects and registers as needed. Whether the daemon can be asked for the model's slices now. */
bool model_prepare(expertd_model *model);

/* Ends the client's request, if it has one. */
void client_end_request(expertd_client *client);

/* Says why slices are being read privately, unless it has been said. */
void client_warn(expertd_client *client, const char *cause);
