/* Makes the functions of an AttentionLoops, for the instruction set of the including file. */
#pragma once

#include "client/kernels/attention/rows.h"
#include "client/kernels/attention/tiles.h"

static void attend(const AttentionWork *work, uint32_t chunk, float *scratch) {
    (work->chain.walk == WALK_TILES ? attend_by_tiles : attend_by_rows)(work, chunk, scratch);
}

static void exp_of_each(const float *from, float *to, size_t n) {
    for (size_t i = 0; i < n; i += LANES)
        store_floats(to + i, libm_exp(load_floats(from + i)));
}
