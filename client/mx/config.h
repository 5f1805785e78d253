/* What a checkpoint's config.json says of its MoE blocks.
 *
 * Only the types in architectures.h are taken. A key that the type reads acts as in Transformers. One that it
 * does not read, but that steers other types, must agree with what the type does anyway. */
#pragma once

#include "client/mx/architectures.h"
#include "client/mx/expertd-mx.h"

typedef struct {
    const Architecture *architecture;
    uint32_t top_k; /* 0 if it is not known */
    uint32_t n_experts;
    uint32_t n_groups, n_groups_kept;
    bool normalises;
    bool may_share, must_share; /* whether a layer has a shared expert */
    float scale;
    expertd_mx_activation activation;
} BlockConfig;

/* After a failure, only `top_k` is of any use. */
int block_config_read(const char *path, BlockConfig *ret);
