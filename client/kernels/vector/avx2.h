/* The operations of vector.h, in AVX2. */
#pragma once

#include <immintrin.h>

#define VECTOR_ROWS 1
#define HAS_DOT4 0
#define HAS_WORD_TABLES 0
#include "client/kernels/vector/vector.h"

INLINE Bytes repeat_row(const void *from) {
    return (Bytes)_mm256_loadu_si256(from);
}

INLINE Bytes repeat_half(const void *from) {
    return (Bytes)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

INLINE Bytes load_rows(Rows rows, size_t at) {
    return repeat_row(rows.first + at);
}

INLINE Bytes load_halves(Rows rows, size_t at) {
    return repeat_half(rows.first + at);
}

INLINE Floats load_float16(Rows rows, size_t at) {
    int16_t value;

    memcpy(&value, rows.first + at, sizeof(value));
    return _mm256_cvtph_ps(_mm_set1_epi16(value));
}

INLINE Floats spread_floats(const float *const values[VECTOR_ROWS]) {
    return splat(*values[0]);
}

/* Blends can run on more ports than the inserts that a compiler would choose. */
INLINE Bytes look_up_entries(const uint8_t *table, int entry_size, const uint16_t *indices) {
    __m256i entries[ROW_LANES];

    UNROLLED_FOR (i, BLOCK / entry_size)
        entries[i] = entry_size == 4 ? _mm256_set1_epi32(((const int32_t *)table)[indices[i]])
                                     : _mm256_set1_epi64x(((const int64_t *)table)[indices[i]]);
    if (entry_size == 4)
        UNROLLED_FOR (i, 4)
            entries[i] = _mm256_blend_epi32(entries[2 * i], entries[2 * i + 1], 0xAA);
    return (Bytes)_mm256_blend_epi32(_mm256_blend_epi32(entries[0], entries[1], 0xCC),
                                     _mm256_blend_epi32(entries[2], entries[3], 0xCC), 0xF0);
}

INLINE Words look_up_words(const uint16_t *table, int size, Words indices) {
    __builtin_trap();
}

INLINE Words shuffle_words(Words values, Words indices) {
    __builtin_trap();
}

INLINE Floats from_float16(const uint16_t values[LANES]) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)values));
}

INLINE Floats from_bfloat16(const uint16_t values[LANES]) {
    const Ints words = {0, 1, 2, 3, 4, 5, 6, 7};

    return (Floats)shuffle_bytes(repeat_half(values), (Bytes)(words * 0x02020000 + 0x01008080));
}

INLINE Floats from_e4m3(const uint8_t values[LANES]) {
    return _mm256_cvtph_ps((__m128i)e4m3_to_float16((LaneWords)_mm_cvtepi8_epi16(_mm_loadu_si64(values)))) *
           256;
}

INLINE Bytes shuffle_bytes(Bytes values, Bytes indices) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)values, (__m256i)indices);
}

INLINE Ints shuffle_lanes(Ints values, Ints indices) {
    return (Ints)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)indices);
}

INLINE void transpose(Ints vectors[ROW_LANES]) {
    __m256i twos[ROW_LANES], fours[ROW_LANES];

    UNROLLED_FOR (i, 4) {
        twos[2 * i] = _mm256_unpacklo_epi32((__m256i)vectors[2 * i], (__m256i)vectors[2 * i + 1]);
        twos[2 * i + 1] = _mm256_unpackhi_epi32((__m256i)vectors[2 * i], (__m256i)vectors[2 * i + 1]);
    }
    UNROLLED_FOR (i, 4) {
        fours[2 * i] = _mm256_unpacklo_epi64(twos[i / 2 * 4 + i % 2], twos[i / 2 * 4 + i % 2 + 2]);
        fours[2 * i + 1] = _mm256_unpackhi_epi64(twos[i / 2 * 4 + i % 2], twos[i / 2 * 4 + i % 2 + 2]);
    }
    UNROLLED_FOR (i, 4) {
        vectors[i] = (Ints)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        vectors[i + 4] = (Ints)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    }
}

INLINE Bytes negate_where(Bytes values, Bytes flags, Bytes bits) {
    Bytes is_set = (Bytes)((flags & bits) == bits);

    return (values ^ is_set) - is_set;
}

INLINE Bytes add_where(Bytes values, Bytes flags, Bytes bits, Bytes terms) {
    return values + ((Bytes)((flags & bits) == bits) & terms);
}

INLINE Words dot2(Bytes quants, Bytes inputs) {
    return (Words)_mm256_maddubs_epi16((__m256i)quants, (__m256i)inputs);
}

INLINE Words dot2_signed(Bytes quants, Bytes inputs) {
    return dot2((Bytes)_mm256_abs_epi8((__m256i)quants),
                (Bytes)_mm256_sign_epi8((__m256i)inputs, (__m256i)quants));
}

INLINE Ints dot4(Ints sums, Bytes quants, Bytes inputs) {
    return dot_words(sums, dot2(quants, inputs), (Words){0} + 1);
}

/* With a plain addition, GCC reorders the sums and runs out of registers. */
INLINE Ints dot_words(Ints sums, Words a, Words b) {
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sums;
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats dot_bfloat16(Floats sums, Floats a, Floats b) {
    __builtin_trap();
}

INLINE Floats fold_two(Floats a, Floats b, int distance) {
    if (distance == 4)
        return _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
    if (distance == 2)
        return _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
    return _mm256_blend_ps(a, b, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xAA), 0xB1);
}

INLINE Ints add_words(Ints sums, Words words) {
    __asm__("vpaddw %1, %0, %0" : "+x"(sums) : "x"(words));
    return sums;
}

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
