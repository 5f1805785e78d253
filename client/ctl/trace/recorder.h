/* Writes the routing of one client as a trace. It follows the first client that `ancestor` admits. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "client/ctl/remote/remote.h"

typedef struct {
    FILE *to;
    pid_t ancestor;       /* the client is this process or a descendant; 0 for any */
    uint64_t most_tokens; /* 0 for no limit */

    uint64_t client, model; /* 0 until one is chosen */
    uint32_t *layers;       /* by group */
    size_t n_groups;
    uint32_t last_group;
    bool in_batch; /* this pass through the layers began with several tokens */
    uint64_t n_tokens;
    bool full;
} Recorder;

int recorder_take(Recorder *recorder, const Wire__Routed *routed);
void recorder_deinit(Recorder *recorder);
