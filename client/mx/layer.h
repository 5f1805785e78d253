/* Runs a layer's experts for a routing that has been chosen, as the daemon serves them: one part of every
 * chosen expert at a time, in whatever order they arrive. So each is read once, and an arena with room for
 * one matrix is enough. The small scales come first and are copied, since a client must not hold one slice
 * while it waits for another. */
#pragma once

#include "client/mx/checkpoint.h"

typedef struct {
    expertd_mx_engine *engine;
    const expertd_mx_checkpoint *checkpoint;
    expertd_model *model; /* NULL to compute from the mapped files */
    const expertd_mx_call *call;
    const expertd_mx_routing *routing;
    bool keeps_floats; /* The call's input is float32, and nothing is rounded to FP8. */
    const CheckpointLayer *tensors;
    const float *shared_weights; /* by token; NULL if the shared expert counts in full */
} LayerRun;

/* `job` is a LayerRun, so that checkpoint_compute() can call this. */
int layer_run(void *job);
