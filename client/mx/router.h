/* A layer's router, as its tensors and the checkpoint's configuration define it. */
#pragma once

#include "client/mx/batch.h"
#include "client/mx/checkpoint.h"

typedef struct {
    const BlockConfig *config;
    size_t hidden;
    uint32_t n_experts, top_k;          /* both are 0 for a dense layer */
    Numbers weights, bias, shared_gate; /* The last two may have no data. */
    bool uses_sigmoid;
} MxRouter;

/* Checks that the tensors and the configuration agree. */
int router_prepare(const expertd_mx_checkpoint *checkpoint, const CheckpointLayer *layer, MxRouter *ret);

typedef struct {
    uint32_t *experts;     /* [n_tokens][top_k] */
    float *weights;        /* likewise */
    float *shared_weights; /* by token; NULL if the shared expert has no gate */
    float *scores, *corrected, *bias;
} Choices;

Choices choices_lay_out(const MxRouter *router, size_t n_tokens, Workspace *workspace);
/* `input` is [n_tokens][hidden]. */
int router_run(expertd_mx_engine *engine, const MxRouter *router, size_t n_tokens, const float *input,
               const Choices *ret);
