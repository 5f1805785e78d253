#include "client/kernels/vector_avx2.h"

#define BLOCK_VECTORS 3
#define BLOCK_ROWS 4
#include "client/kernels/attention/loops.h"

INLINE Floats round_to_float16(Floats values) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats from_int8(const int8_t values[LANES]) {
    return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(values)));
}

INLINE Floats maximum(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE unsigned lanes_above(Floats a, Floats b) {
    return (unsigned)_mm256_movemask_ps((Floats)(a > b));
}

INLINE unsigned lanes_unequal(Floats a, Floats b) {
    return (unsigned)_mm256_movemask_ps((Floats)(a != b));
}

INLINE void transpose_floats(Floats vectors[LANES]) {
    transpose((Ints *)vectors);
}

INLINE Doubles to_doubles(Floats values, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(values, 1) : _mm256_castps256_ps128(values));
}

INLINE Floats from_doubles(Doubles low, Doubles high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles c) {
    return _mm256_fmadd_pd(a, b, c);
}

INLINE Floats two_to_the(Floats power) {
    return (Floats)((UnsignedInts)(power + (0x1.8p23F + 127)) << 23);
}

/* A power that no normal float has is applied in two steps, and so rounds twice. */
INLINE Floats finish_tile_exp(Floats higher, Floats square, Floats linear, Floats rest, Floats power) {
    Floats fraction = fused(higher, square, linear * rest), factor = two_to_the(maximum(power, splat(-127)));
    Floats usual = fused(fraction, factor, factor);

    if (__builtin_expect(!(lanes_above(splat(-126), power) & lanes_above(power, splat(-151))), 1))
        return usual;
    return choose(power < -126, (fraction + 1) * two_to_the(power + 64) * 0x1p-64F, usual);
}

const AttentionPath attention_avx2 = {BLOCK_QUERIES, attend, merge_chunks, exp_of_each};
