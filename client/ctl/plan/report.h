/* Prints plans, as text or as JSON. */
#pragma once

#include "client/ctl/plan/plan.h"

int report_plan(const Planner *planner, const ModelPlan *plan, bool json);
/* Sorts them by size, and gives each a row. */
int report_comparison(const Planner *planner, ModelPlan *plans, size_t n, bool json);
