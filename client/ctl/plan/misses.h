/* How often an arena of a given size misses: by the model's profile, or else as is usual. */
#pragma once

#include "client/ctl/plan/outline.h"

typedef struct {
    double *uses; /* by expert, the most used first; NULL without a profile */
    size_t n_experts;
    double used_share; /* of the experts, by one token */
} MissCurve;

/* With `path` NULL, it looks for a profile of the model's name among the daemon's, and need not find one. */
int miss_curve_read(MissCurve *curve, const Outline *model, const char *path);
/* The share of a token's experts that must be read, if the arena holds the share `held` of all. */
double miss_curve_at(const MissCurve *curve, double held);
void miss_curve_deinit(MissCurve *curve);
