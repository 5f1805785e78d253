/* What a checkpoint's tensor is, going by its name: PREFIXlayers.N.BLOCK.REST */
#pragma once

#include <stdbool.h>
#include <stdint.h>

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
    uint32_t layer, expert, part;
    TensorRole role;
    int prefix_length;
    int mlp_length; /* up to the expert's number, or to the part */
    unsigned matrix_spelling, scale_spelling;
} TensorName;

/* Returns false for a tensor that plays no part in a layer's MLP or MoE block. */
bool name_parse(const char *text, TensorName *ret);

typedef struct {
    char text[64];
} PartName;

/* Like "gate_proj.weight", in the spellings of `like`. */
PartName name_of_part(const TensorName *like, uint32_t part);
