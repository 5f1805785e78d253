/* The operations on floats that attention needs beside those of vector.h, which an instruction set defines.
 */
#pragma once

#include <math.h>

#include "client/kernels/attention/work.h"
#include "client/kernels/vector.h"

typedef double Doubles VECTOR;

INLINE Floats round_to_float16(Floats values);
INLINE Floats from_int8(const int8_t values[LANES]);
/* It is `b` if either is NaN. */
INLINE Floats maximum(Floats a, Floats b);
/* Has a bit for each lane in which the comparison holds. */
INLINE unsigned lanes_above(Floats a, Floats b);
INLINE unsigned lanes_unequal(Floats a, Floats b);

/* Lane i of vector j changes places with lane j of vector i. */
INLINE void transpose_floats(Floats vectors[LANES]);

INLINE Doubles to_doubles(Floats values, int half);
INLINE Floats from_doubles(Doubles low, Doubles high);
INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles c);
/* Finishes the exponential of tiles, which is (`higher` * `square` + `linear` * `rest` + 1) * 2^`power`. ggml
 * rounds that in another way for each instruction set. Lanes where `power` is below -150 become 0. */
INLINE Floats finish_tile_exp(Floats higher, Floats square, Floats linear, Floats rest, Floats power);

INLINE void scale_floats(float *values, size_t n, float factor) {
    for (size_t i = 0; i < n; i += LANES)
        store_floats(values + i, load_floats(values + i) * factor);
}
