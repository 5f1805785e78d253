/* What a checkpoint's config.json says of its MoE blocks. */
#pragma once

#include <stdbool.h>

#include "client/mx/expertd-mx.h"

typedef struct {
    uint32_t top_k;     /* 0 if it is not given */
    uint32_t n_experts; /* likewise */
    uint32_t n_groups, n_groups_kept;
    enum { SCORES_UNSTATED, SCORES_SOFTMAX, SCORES_SIGMOID } scoring;
    bool needs_bias, normalises;
    float scale;
    expertd_mx_activation activation;
} BlockConfig;

/* After a failure, `ret` has what was read before it. */
int block_config_read(const char *path, BlockConfig *ret);
