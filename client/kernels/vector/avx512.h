/* The operations of vector.h, in AVX-512. */
#pragma once

#include <immintrin.h>

#define VECTOR_ROWS 2
#define HAS_DOT4 1
#define HAS_WORD_TABLES 1
#include "client/kernels/vector/vector.h"

#define SECOND_ROW 0xFF00

INLINE Bytes repeat_row(const void *from) {
    return (Bytes)_mm512_broadcast_i64x4(_mm256_loadu_si256(from));
}

INLINE Bytes repeat_half(const void *from) {
    return (Bytes)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}

INLINE Bytes load_rows(Rows rows, size_t at) {
    __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(rows.first + at)));

    return (Bytes)_mm512_inserti64x4(first, _mm256_loadu_si256((const void *)(rows.first + rows.stride + at)),
                                     1);
}

INLINE Bytes load_halves(Rows rows, size_t at) {
    return (Bytes)_mm512_mask_broadcast_i32x4((__m512i)repeat_half(rows.first + at), SECOND_ROW,
                                              _mm_loadu_si128((const void *)(rows.first + rows.stride + at)));
}

INLINE Floats load_float16(Rows rows, size_t at) {
    int16_t first, second;

    memcpy(&first, rows.first + at, sizeof(first));
    memcpy(&second, rows.first + rows.stride + at, sizeof(second));
    return _mm512_cvtph_ps(_mm256_mask_set1_epi16(_mm256_set1_epi16(first), SECOND_ROW, second));
}

INLINE Floats spread_floats(const float *const values[VECTOR_ROWS]) {
    return _mm512_mask_blend_ps(SECOND_ROW, splat(*values[0]), splat(*values[1]));
}

/* Only entries of 8 bytes come in tables that are too large for look_up_words(). */
INLINE Bytes look_up_entries(const uint8_t *table, int entry_size, const uint16_t *indices) {
    __m256i rows[VECTOR_ROWS];

    UNROLLED_FOR (row, VECTOR_ROWS) {
        __m256i entries[4];

        UNROLLED_FOR (i, 4)
            entries[i] = _mm256_set1_epi64x(((const int64_t *)table)[indices[16 * row + i]]);
        rows[row] = _mm256_blend_epi32(_mm256_blend_epi32(entries[0], entries[1], 0xCC),
                                       _mm256_blend_epi32(entries[2], entries[3], 0xCC), 0xF0);
    }
    return (Bytes)_mm512_inserti64x4(_mm512_castsi256_si512(rows[0]), rows[1], 1);
}

/* Each permutation picks from 64 words, by the low six bits. The others choose among the results. */
INLINE Words look_up_words(const uint16_t *table, int size, Words indices) {
    __m512i picks[MOST_CODES / 64];

    UNROLLED_FOR (i, size / 64)
        picks[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * i), (__m512i)indices,
                                             _mm512_loadu_si512(table + 64 * i + 32));
    UNROLLED_FOR (bit, __builtin_ctz((unsigned)size / 64))
        UNROLLED_FOR (i, size / 128 >> bit)
            picks[i] = _mm512_mask_blend_epi16(
                _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16((int16_t)(64 << bit))),
                picks[2 * i], picks[2 * i + 1]);
    return (Words)picks[0];
}

INLINE Words shuffle_words(Words values, Words indices) {
    const Ints second_row = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};

    return (Words)_mm512_permutexvar_epi16((__m512i)(indices + (Words)(second_row * 0x100010)),
                                           (__m512i)values);
}

INLINE Floats from_float16(const uint16_t values[LANES]) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)values));
}

INLINE Floats from_bfloat16(const uint16_t values[LANES]) {
    return (Floats)((UnsignedInts)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)values)) << 16);
}

INLINE Floats from_e4m3(const uint8_t values[LANES]) {
    LaneWords words = (LaneWords)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)values));

    return _mm512_cvtph_ps((__m256i)e4m3_to_float16(words)) * 256;
}

INLINE Bytes shuffle_bytes(Bytes values, Bytes indices) {
    return (Bytes)_mm512_shuffle_epi8((__m512i)values, (__m512i)indices);
}

INLINE Ints shuffle_lanes(Ints values, Ints indices) {
    indices += (Ints){0, 0, 0, 0, 0, 0, 0, 0, 8, 8, 8, 8, 8, 8, 8, 8};
    return (Ints)_mm512_permutexvar_epi32((__m512i)indices, (__m512i)values);
}

INLINE void transpose(Ints vectors[ROW_LANES]) {
    const Longs low_halves = {0, 1, 8, 9, 4, 5, 12, 13};
    __m512i twos[ROW_LANES], fours[ROW_LANES];

    UNROLLED_FOR (i, 4) {
        twos[2 * i] = _mm512_unpacklo_epi32((__m512i)vectors[2 * i], (__m512i)vectors[2 * i + 1]);
        twos[2 * i + 1] = _mm512_unpackhi_epi32((__m512i)vectors[2 * i], (__m512i)vectors[2 * i + 1]);
    }
    UNROLLED_FOR (i, 4) {
        fours[2 * i] = _mm512_unpacklo_epi64(twos[i / 2 * 4 + i % 2], twos[i / 2 * 4 + i % 2 + 2]);
        fours[2 * i + 1] = _mm512_unpackhi_epi64(twos[i / 2 * 4 + i % 2], twos[i / 2 * 4 + i % 2 + 2]);
    }
    UNROLLED_FOR (i, 4) {
        vectors[i] = (Ints)_mm512_permutex2var_epi64(fours[i], (__m512i)low_halves, fours[i + 4]);
        vectors[i + 4] = (Ints)_mm512_permutex2var_epi64(fours[i], (__m512i)(low_halves + 2), fours[i + 4]);
    }
}

INLINE Bytes negate_masked(Bytes values, __mmask64 mask) {
    return (Bytes)_mm512_mask_sub_epi8((__m512i)values, mask, _mm512_setzero_si512(), (__m512i)values);
}

INLINE Bytes negate_where(Bytes values, Bytes flags, Bytes bits) {
    return negate_masked(values, _mm512_test_epi8_mask((__m512i)flags, (__m512i)bits));
}

INLINE Bytes add_where(Bytes values, Bytes flags, Bytes bits, Bytes terms) {
    return (Bytes)_mm512_mask_add_epi8((__m512i)values, _mm512_test_epi8_mask((__m512i)flags, (__m512i)bits),
                                       (__m512i)values, (__m512i)terms);
}

INLINE Words dot2(Bytes quants, Bytes inputs) {
    return (Words)_mm512_maddubs_epi16((__m512i)quants, (__m512i)inputs);
}

INLINE Words dot2_signed(Bytes quants, Bytes inputs) {
    return dot2((Bytes)_mm512_abs_epi8((__m512i)quants),
                negate_masked(inputs, _mm512_movepi8_mask((__m512i)quants)));
}

/* With the intrinsics for these two, GCC 12 copies the sums before and after each instruction. */
INLINE Ints dot4(Ints sums, Bytes quants, Bytes inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(quants), "v"(inputs));
    return sums;
}

INLINE Ints dot_words(Ints sums, Words a, Words b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

/* An intrinsic would let the compiler use such instructions elsewhere, and not every processor has them. */
INLINE Floats dot_bfloat16(Floats sums, Floats a, Floats b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Floats fold_two(Floats a, Floats b, int distance) {
    const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints own = lanes + (lanes & distance) * (LANES / distance);

    return _mm512_permutex2var_ps(a, (__m512i)own, b) +
           _mm512_permutex2var_ps(a, (__m512i)(own ^ distance), b);
}

INLINE Ints add_words(Ints sums, Words words) {
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(words));
    return sums;
}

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
