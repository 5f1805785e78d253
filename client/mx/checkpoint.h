/* The MLPs of a DeepSeek FP8 checkpoint, as a catalog. A layer has a group for its routed experts, and a
 * group of one for its shared expert or dense MLP. The parts are the three matrices' scales, then their
 * weights. */
#pragma once

#include <stdbool.h>

#include "client/formats/safetensors.h"
#include "client/mx/expertd-mx.h"

enum { DEEPSEEK_GATE, DEEPSEEK_UP, DEEPSEEK_DOWN, DEEPSEEK_MATRICES, DEEPSEEK_PARTS = 2 * DEEPSEEK_MATRICES };

typedef struct {
    uint32_t number, layer, n_experts;
    bool routed;
    size_t intermediate;
} DeepseekGroup;

struct expertd_mx_checkpoint {
    char name[256];
    SafetensorsShards shards;
    expertd_catalog *catalog;
    DeepseekGroup *groups;
    size_t n_groups, groups_capacity;
    size_t hidden;
    uint32_t top_k;       /* from config.json; 0 without one */
    uint64_t other_bytes; /* of tensors that are not in the catalog */
};

/* NULL if there is none. */
const DeepseekGroup *deepseek_group(const expertd_mx_checkpoint *checkpoint, uint32_t layer, bool routed);
