/* Predicts a model's speed on llama.cpp, for a short context and an arena that is warm.
 *
 * A token's time is its computing plus its waiting. The first comes from the weights that it uses and the
 * speeds of the memory and the kernels. The second comes from the bytes that miss, the disk's speed, and
 * its latency for each layer that misses.
 *
 * The constants are fitted to measurements. `scripts/bench prediction` checks them with other arenas and
 * disks than they were fitted to. */
#pragma once

#include "client/ctl/plan/machine.h"
#include "client/ctl/plan/model_summary.h"

/* How often an arena of a given size misses: by the model's profile, or else as is usual. */
typedef struct {
    double *uses; /* by expert, the most used first; NULL without a profile */
    size_t n_experts;
    double used_share; /* of the experts, by one token */
} MissCurve;

/* With `path` NULL, it looks for a profile of the model's name among the daemon's, and need not find one. */
int miss_curve_read(MissCurve *curve, const ModelSummary *model, const char *path);
void miss_curve_deinit(MissCurve *curve);

/* A range runs from the prediction divided by this, to the prediction times this. Its ends are at most 1.6
 * times apart, since a wider one would tell the user little. */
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
Speed speed_predict(const ModelSummary *model, Machine *machine, const MissCurve *misses, uint64_t arena,
                    uint32_t batch);
