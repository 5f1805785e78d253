#pragma once

#include "base/array.h"
#include "base/pool.h"
#include "client/mx/path.h"

struct expertd_mx_engine {
    const VectorPath *path;
    expertd_mx_schedule schedule;
    size_t l2_bytes, l3_bytes;
    unsigned n_threads;
    Pool *pool;
    Scratch block_memory;
};
