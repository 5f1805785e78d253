/* An engine: the threads, the loops for one instruction set, and the sizes of the caches. Whoever made it
 * owns it, and gives it one call at a time. Also the checks and conversions that an MLP's and a layer's
 * calls share. */
#pragma once

#include "base/array.h"
#include "base/pool.h"
#include "client/mx/loops.h"

struct expertd_mx_engine {
    const MxLoops *loops;
    expertd_mx_schedule schedule;
    size_t l2_bytes, l3_bytes;
    unsigned n_threads;
    Pool *pool;
    Scratch block_memory;
};

int call_check(const expertd_mx_call *call, size_t hidden, size_t workspace_needed);
Input call_input(const expertd_mx_call *call, size_t hidden);
Output call_output(const expertd_mx_call *call, size_t hidden);
