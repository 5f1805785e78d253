/* The MLPs of an FP8 checkpoint, as a catalog. A layer has a group for its routed experts, and a group of
 * one for its shared expert or dense MLP. A checkpoint owns its mapped shards and its catalog, and what it
 * has read of their headers never changes. */
#pragma once

#include <limits.h>

#include "client/formats/numbers.h"
#include "client/mx/config.h"

enum { MATRIX_GATE, MATRIX_UP, MATRIX_DOWN, N_MATRICES };
/* An expert's parts are its three matrices' scales, and then their weights. */
#define N_PARTS (2 * N_MATRICES)

typedef enum {
    ROLE_ROUTED, /* a part of a routed expert */
    ROLE_SHARED, /* a part of the shared expert, or of a dense layer's MLP */
    ROLE_ROUTER,
    ROLE_BIAS,        /* It corrects the scores for the choice, and not for the weights. */
    ROLE_SHARED_GATE, /* Its sigmoid weighs the shared expert. */
    ROLE_UNKNOWN,
    N_ROLES
} TensorRole;

typedef struct {
    uint32_t number, n_experts; /* It has no experts if the layer has no such group. */
    size_t intermediate;
    NumberType scale_types[N_MATRICES];
} ExpertGroup;

typedef struct {
    const SafetensorsFile *file;
    const SafeTensor *tensor; /* NULL if there is none */
} TensorPlace;

typedef struct {
    uint32_t number;
    ExpertGroup routed, shared;
    TensorPlace by_role[N_ROLES]; /* one of the tensors that are not in the catalog */
} CheckpointLayer;

struct expertd_mx_checkpoint {
    char name[256];
    SafetensorsShards shards;
    expertd_catalog *catalog;
    CheckpointLayer *layers;
    size_t n_layers, layers_capacity;
    size_t hidden;
    uint64_t other_bytes; /* of tensors that are not in the catalog */

    char config_path[PATH_MAX];
    BlockConfig config;
    /* Only routing needs the configuration, so a fault in it waits until then. */
    int config_result;
    char config_fault[1024];
};

/* Opens a checkpoint to look at. Unlike expertd_mx_checkpoint_open(), it reads no weights. */
int checkpoint_read(const char *path, expertd_mx_checkpoint **ret);
/* Calls `compute` until the files have stayed as they are during a call, and returns that call's result. */
int checkpoint_compute(const expertd_mx_checkpoint *checkpoint, int (*compute)(void *job), void *job);

/* NULL if the checkpoint has no MLP there, in FP8 or not. */
const CheckpointLayer *checkpoint_layer(const expertd_mx_checkpoint *checkpoint, uint32_t number);
/* Fails unless the layer has a group. */
int checkpoint_require_layer(const expertd_mx_checkpoint *checkpoint, uint32_t number,
                             const CheckpointLayer **ret);
