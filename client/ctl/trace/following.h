/* Decides whose routing belongs in a trace: that of one model, in one process or below it.
 * A server that wakes from sleep is a new client, and its model may have a new id. */
#pragma once

#include <sys/types.h>

#include "client/ctl/remote/remote.h"

typedef struct {
    uint64_t client, model;
    bool is_followed;
} Verdict;

typedef struct {
    pid_t ancestor;     /* 0 for the first process that routes */
    const char *wanted; /* a model's name or id; NULL for the first that routes */

    Wire__ToClient *answer;
    const Wire__Profile *model; /* points into `answer`; NULL until one is chosen */
    Verdict *verdicts;
    size_t n_verdicts, capacity;
} Following;

/* Returns 1 if the decision belongs in the trace, and 0 if it does not. */
int following_admits(Following *following, const Wire__Routed *routed);
void following_deinit(Following *following);
