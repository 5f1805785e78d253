/* What `plan` finds out about a model, and prints: its sizes, whether it fits, and how fast it would be.
 *
 * The sizes and the added flags come from the code that `run` and `doctor` use. One Planner serves all the
 * models of a command, so the machine is measured once, and only if some model fits. */
#pragma once

#include "client/ctl/plan/speed.h"
#include "client/sizing/tuning.h"

/* What the user asked for, and what the plans of several models share. */
typedef struct {
    SizingRequest request;
    uint64_t memory_limit, n_slots; /* `run` goes by these, and not by what is free. */
    bool predicts;
    const char *profile; /* NULL to look for one */
    Machine machine;
    Http http;
} Planner;

typedef struct {
    ModelSummary model; /* It keeps none of the headers. */
    Sizing sizing;
    Tuning tuning; /* of a llama-server with that context */
    bool has_speed, has_profile;
    Speed speed, with_twice_the_memory, with_second_drive;
} ModelPlan;

uint64_t plan_default_memory(void);
int plan_make(Planner *planner, const char *path_or_url, ModelPlan *ret);

int report_plan(const Planner *planner, const ModelPlan *plan, bool json);
/* Sorts them by size, and gives each a row. */
int report_comparison(const Planner *planner, ModelPlan *plans, size_t n, bool json);
