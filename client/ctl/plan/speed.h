/* Predicts a model's speed on llama.cpp, for a short context and an arena that is warm. */
#pragma once

#include "client/ctl/plan/machine.h"
#include "client/ctl/plan/misses.h"

/* A range runs from the prediction divided by this, to the prediction times this. */
#define SPEED_SPREAD 1.26
/* The speed of prompts is for one of this length. */
#define PROMPT_TOKENS 1000

typedef enum { LIMIT_DISK, LIMIT_MEMORY_BANDWIDTH, LIMIT_CORES } SpeedLimit;

typedef struct {
    double generation, prompt; /* in tokens a second */
    double miss_rate;
    SpeedLimit limit; /* of generation */
} Speed;

/* The model must be a GGUF one, and the machine must have been measured. */
Speed speed_predict(const Outline *model, Machine *machine, const MissCurve *misses, uint64_t arena,
                    uint32_t batch);
