#define LANES 16
#define STEP 8
#define NAME loops_avx512

#include <immintrin.h>

#include "client/mx/loops/vectors.h"

INLINE BitsVector widen_bytes(const uint8_t *bytes) {
    return (BitsVector)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes));
}

INLINE FloatVector repeat_quad(const float *quad) {
    return _mm512_broadcast_f32x4(_mm_loadu_ps(quad));
}

/* The conversion is explained in avx2.c. */
INLINE void expand(const uint8_t *bytes, FloatVector pair[2]) {
    __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes)), 7);
    __m512i halves =
        shifted ^ (_mm512_add_epi16(shifted, _mm512_set1_epi16(0x80)) & _mm512_set1_epi16(0x4000));

    pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

#include "client/mx/loops/body.h"
