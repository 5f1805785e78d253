/* Turns the routing that the daemon reports into a trace, for `expertctl trace`. Prompts are left out.
 *
 * A pass is one token's or one batch's way through the layers. Only its end shows whether it was a prompt,
 * and the passes of two clients must not be mixed, so each client's decisions are held until its pass is
 * over. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "client/ctl/remote/remote.h"

typedef struct {
    uint64_t client, model;
    bool is_admitted;
} FilteredClient;

/* Decides whose routing belongs in a trace: that of one model, in one process or below it.
 * A server that wakes from sleep is a new client, and its model may have a new id. */
typedef struct {
    pid_t ancestor;     /* 0 for the first process that routes */
    const char *wanted; /* a model's name or id; NULL for the first that routes */

    Wire__ToClient *answer;
    const Wire__Profile *model; /* points into `answer`; NULL until one is chosen */
    FilteredClient *clients;
    size_t n_clients, capacity;
} RoutingFilter;

typedef struct {
    uint32_t group, n_tokens, n_experts, top_k;
    size_t first; /* the index of its first expert in the stream's `experts` */
} Decision;

/* What one client has routed, and is still to be written. */
typedef struct {
    uint64_t client, period;
    Decision *decisions;
    uint32_t *experts;
    size_t n_decisions, n_experts, decisions_capacity, experts_capacity;
    bool lacks_start;
} RoutingStream;

typedef struct {
    FILE *to;
    RoutingFilter filter;
    uint64_t most_tokens; /* 0 for no limit */
    bool began_midway;    /* a client may have been in the middle of a pass */

    RoutingStream *streams;
    size_t n_streams, capacity;
    bool has_periods;    /* the clients have been seen to mark the ends of their passes */
    uint32_t last_group; /* the highest that has routed */
    uint64_t n_tokens;
    int write_error;
    bool full; /* it takes no more, because of `most_tokens` or `write_error` */
} Recorder;

int recorder_take(Recorder *recorder, const Wire__Routed *routed);
/* Writes what is still held. */
void recorder_finish(Recorder *recorder);
void recorder_deinit(Recorder *recorder);
