/* The eviction policies that `simulate` compares. None needs a daemon, and all experts count as equally
 * large.
 *
 * Each function counts a trace's misses in a cache of `n_slots` experts that starts empty, or returns
 * -ENOMEM. A step's own experts are not evicted until it has used them. */
#pragma once

#include "client/ctl/trace/trace_file.h"

/* This runs the same cache code as the daemon. */
int64_t policy_live_misses(const Trace *trace, size_t n_slots);
int64_t policy_lru_misses(const Trace *trace, size_t n_slots);
/* This evicts the expert whose next use is furthest ahead, which gives the fewest misses possible. */
int64_t policy_optimal_misses(const Trace *trace, size_t n_slots);
