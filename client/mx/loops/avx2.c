#define LANES 8
#define STEP 4
#define NAME loops_avx2

#include <immintrin.h>

#include "client/mx/loops/vectors.h"

INLINE BitsVector widen_bytes(const uint8_t *bytes) {
    return (BitsVector)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
}

INLINE FloatVector repeat_quad(const float *quad) {
    return _mm256_broadcast_ps((const void *)quad);
}

/* Shifted by 7, an element is a 16-bit float of 1/256 of its value, subnormals included, but for bit 14,
 * which holds a copy of the sign. Adding one to the element carries into that bit only from NaN, so the sum
 * clears it for every number and sets it for NaN. */
INLINE void expand(const uint8_t *bytes, FloatVector pair[2]) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes)), 7);
    __m256i halves =
        shifted ^ (_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));

    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

#include "client/mx/loops/body.h"
