/* What a checkpoint's config.json says of its MoE blocks.
 *
 * Each model type routes in its own way, so only those are taken that have been compared with Transformers. A
 * key that the type reads acts as it does there. One that it does not read, but that steers other types, must
 * agree with what the type does anyway. */
#pragma once

#include <stdbool.h>

#include "client/mx/expertd-mx.h"

typedef enum {
    HAS_SIGMOID = 1 << 0,  /* Scores are sigmoids, and a bias corrects them for the choice. Else a softmax. */
    HAS_SHARED = 1 << 1,   /* It has a shared expert. */
    GATES_SHARED = 1 << 2, /* That has a gate. */
    AVERAGES_SHARED = 1 << 3, /* That is not just added, unless shared_expert_combination_strategy says so. */
    NORMALISES = 1 << 4,      /* It does so unless it reads norm_topk_prob, and that is false. */
    READS_NORM = 1 << 5,      /* norm_topk_prob */
    READS_GROUPS = 1 << 6,    /* n_group and topk_group */
    READS_METHOD = 1 << 7,    /* topk_method, whose greedy choice ignores those two. */
    MASKS_WITH_ZERO = 1 << 8, /* An expert outside the best groups scores zero, and not minus infinity. */
    NULL_GROUPS = 1 << 9,     /* Null counts as absent for the groups. */
    NULL_SCALE = 1 << 10,     /* Likewise for the scale. */
    ONLY_SILU = 1 << 11,      /* Some of its experts ignore hidden_act. */
} Trait;

/* The numbers hold where a key is absent, or is not read. */
typedef struct {
    const char *type;
    unsigned traits;
    uint32_t top_k; /* 0 if it must be given */
    float scale;
    const char *scale_key;            /* NULL if none is read */
    uint32_t n_groups, n_groups_kept; /* 0 for a single group */
} Architecture;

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
