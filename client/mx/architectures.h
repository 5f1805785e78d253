/* The model types whose MoE blocks have been compared with Transformers', and how each one routes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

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

/* Returns NULL for a type that has not been compared. */
const Architecture *architecture_find(const char *type);
