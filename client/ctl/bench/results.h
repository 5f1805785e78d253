/* Prints what `bench` found, with all that a reader of a bug report would ask about the machine. */
#pragma once

#include "client/ctl/bench/timed_run.h"
#include "client/ctl/plan/machine.h"
#include "client/ctl/plan/outline.h"

typedef struct {
    Outline model;
    Machine machine;
    Workload work;
    uint64_t arena_bytes; /* the daemon's budget at the end; 0 if it was gone */
    TimedRun stock, paged;
} BenchResults;

int results_print(const BenchResults *results, bool json);
