/* Misses of a trace in a cache of `n_slots` experts that starts empty. In each, a step's own experts are not
 * evicted until it has used them. All return -ENOMEM when out of memory. */
#pragma once

#include "client/ctl/trace/trace_file.h"

/* With the code that the daemon runs. */
int64_t policy_live_misses(const Trace *trace, size_t n_slots);
int64_t policy_lru_misses(const Trace *trace, size_t n_slots);
/* Evicts what is needed furthest ahead, as only one who knows the future can. */
int64_t policy_optimal_misses(const Trace *trace, size_t n_slots);
