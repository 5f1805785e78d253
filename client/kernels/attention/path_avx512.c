#include "client/kernels/vector_avx512.h"

#define BLOCK_VECTORS 2
#define BLOCK_ROWS 8
#include "client/kernels/attention/loops.h"

INLINE Floats round_to_float16(Floats values) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats from_int8(const int8_t values[LANES]) {
    return to_floats((Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)values)));
}

INLINE Floats maximum(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE unsigned lanes_above(Floats a, Floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

INLINE unsigned lanes_unequal(Floats a, Floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ);
}

INLINE void transpose_floats(Floats vectors[LANES]) {
    transpose((Ints *)vectors);
    transpose((Ints *)vectors + ROW_LANES);
    UNROLLED_FOR (i, ROW_LANES) {
        Floats upper = vectors[i], lower = vectors[i + ROW_LANES];

        vectors[i] = _mm512_shuffle_f32x4(upper, lower, 0x44);
        vectors[i + ROW_LANES] = _mm512_shuffle_f32x4(upper, lower, 0xEE);
    }
}

INLINE Doubles to_doubles(Floats values, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(values, 1) : _mm512_castps512_ps256(values));
}

INLINE Floats from_doubles(Doubles low, Doubles high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}

INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles c) {
    return _mm512_fmadd_pd(a, b, c);
}

INLINE Floats finish_tile_exp(Floats higher, Floats square, Floats linear, Floats rest, Floats power) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, splat(-150), _CMP_NLT_UQ),
                                  fused(higher, square, fused(linear, rest, splat(1))), power);
}

const AttentionPath attention_avx512 = {BLOCK_QUERIES, attend, merge_chunks, exp_of_each};
