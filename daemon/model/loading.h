/* Plans which experts to read in the background: those of a list, or those that a profile favours.
 * A plan begins and ends on the event loop. In between, a worker fills it in. */
#pragma once

#include "daemon/model/models.h"

typedef struct {
    ModelRecord *model;
    ModelState *state;
    uint64_t *pinned; /* a copy of the cache's bitmap; those experts have their room already */
    uint64_t room;
    LoadPlan plan;
} Loading;

/* It keeps the model until loading_end(). NULL when out of memory. */
Loading *loading_begin(ModelRecord *model);

/* These take as many experts as fit beside the pins. Those of the list must be distinct and exist. */
int loading_plan_list(Loading *loading, const uint32_t *experts, size_t n_experts);
int loading_plan_profile(Loading *loading);

/* Starts the reads, if a plan was made, and frees `loading`. `ret`, unless NULL, counts what will be read. */
void loading_end(Loading *loading, bool asked, Wire__Done *ret);
