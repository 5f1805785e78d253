/* One layer of a checkpoint, on hidden states from a file or on random ones. */
#pragma once

#include <stdbool.h>

#include "client/mx/expertd-mx.h"

#define FIRST_ROUTED_LAYER UINT64_MAX

typedef struct {
    const char *checkpoint;
    uint64_t layer;
    const char *input, *output;   /* either may be NULL */
    uint64_t n_tokens, n_repeats; /* of random states */
    bool json;
} BlockJob;

int block_job_run(expertd_mx_engine *engine, const BlockJob *job);
