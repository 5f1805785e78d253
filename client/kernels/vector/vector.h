/* The vectors that the loops are written in, and the operations on them that an instruction set must
 * define. A new set needs such a file beside this one, a .c in matmul/ and in attention/ that compiles the
 * loops with it, a quantiser, and the chains that ggml uses on it.
 *
 * A vector holds the same 32 bytes of each of VECTOR_ROWS rows of weights. A row's bytes are two halves of
 * 16, or eight lanes of four. The including file sets VECTOR_ROWS, and HAS_DOT4 if dot4() is one
 * instruction. */
#pragma once

#include <math.h>
#include <string.h>

#include "client/kernels/formats.h"
#include "client/kernels/kernels.h"

#define ROW_LANES 8
#define LANES (ROW_LANES * VECTOR_ROWS)

#define VECTOR __attribute__((vector_size(4 * LANES)))
typedef uint8_t Bytes VECTOR;
typedef int16_t Words VECTOR;
typedef uint16_t UnsignedWords VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t UnsignedInts VECTOR;
typedef uint64_t Longs VECTOR;
typedef float Floats VECTOR;
typedef double Doubles VECTOR;
typedef float LooseFloats __attribute__((vector_size(4 * LANES), aligned(4)));

/* These repeat a list of elements to fill a vector. */
#if VECTOR_ROWS == 1
#define EACH_ROW(...) __VA_ARGS__
#else
#define EACH_ROW(...) __VA_ARGS__, __VA_ARGS__
#endif
#define EACH_HALF(...) EACH_ROW(__VA_ARGS__, __VA_ARGS__)

/* The loop's count is a constant once inlined, and its arrays must become registers. */
#define UNROLLED_FOR(i, n) _Pragma("GCC unroll 16") for (int(i) = 0, i##_end = (n); (i) < i##_end; (i)++)

/* The same place in each of a vector's rows. */
typedef struct {
    const uint8_t *first;
    size_t stride;
} Rows;

INLINE Bytes load_rows(Rows rows, size_t at);
/* Both halves of a row get the same 16 bytes. */
INLINE Bytes load_halves(Rows rows, size_t at);
/* All lanes of a row get its one value. */
INLINE Floats load_float16(Rows rows, size_t at);
INLINE Floats spread_floats(const float *const values[VECTOR_ROWS]);
/* Each row gets the entries of 4 or 8 bytes that its indices name. The next row's are 16 further on. */
INLINE Bytes look_up_entries(const uint8_t *table, int entry_size, const uint16_t *indices);
/* Only an instruction set with HAS_WORD_TABLES needs these two. In the second, an index picks a word of its
 * own row. */
INLINE Words look_up_words(const uint16_t *table, int size, Words indices);
INLINE Words shuffle_words(Words values, Words indices);
/* Every row gets the same 32 bytes, or every half the same 16. */
INLINE Bytes repeat_row(const void *from);
INLINE Bytes repeat_half(const void *from);
INLINE Floats from_float16(const uint16_t values[LANES]);
INLINE Floats from_bfloat16(const uint16_t values[LANES]);
INLINE Floats from_e4m3(const uint8_t values[LANES]);

/* An index picks a byte of its own half, or gives 0 if its top bit is set. */
INLINE Bytes shuffle_bytes(Bytes values, Bytes indices);
/* An index picks a lane of its own row. */
INLINE Ints shuffle_lanes(Ints values, Ints indices);
/* Lane i of vector j changes places with lane j of vector i, in each row. */
INLINE void transpose(Ints vectors[ROW_LANES]);
/* Negates the bytes for which `flags` has the one bit that `bits` has. */
INLINE Bytes negate_where(Bytes values, Bytes flags, Bytes bits);
INLINE Bytes add_where(Bytes values, Bytes flags, Bytes bits, Bytes terms);

/* Each word is the sum of two products of bytes. `quants` are below 128, and `inputs` are signed. */
INLINE Words dot2(Bytes quants, Bytes inputs);
INLINE Words dot2_signed(Bytes quants, Bytes inputs);
/* Adds four products of bytes to each lane. With HAS_DOT4, `quants` may be up to 255. */
INLINE Ints dot4(Ints sums, Bytes quants, Bytes inputs);
/* Adds two products of words to each lane. */
INLINE Ints dot_words(Ints sums, Words a, Words b);
INLINE Floats fused(Floats a, Floats b, Floats c);
/* Each lane of `a` and `b` has two BF16. Only CHAIN_PAIRS needs this. */
INLINE Floats dot_bfloat16(Floats sums, Floats a, Floats b);
/* A lane whose number has the bit `distance` gets the sum of two lanes of `b`, that far apart. The others get
 * that of `a`. */
INLINE Floats fold_two(Floats a, Floats b, int distance);
/* Adds to each word of `sums`. The compiler cannot reorder these, which would need more registers than there
 * are. */
INLINE Ints add_words(Ints sums, Words words);

/* Only attention needs these. */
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

/* Subtracting zero changes no float, not even -0, so the compiler only broadcasts. */
INLINE Floats splat(float value) {
    return value - (Floats){0};
}

INLINE Ints splat_lane(const void *from) {
    int32_t value;

    memcpy(&value, from, sizeof(value));
    return (Ints){0} + value;
}

INLINE Bytes splat_byte(uint8_t value) {
    return (Bytes){0} + value;
}

INLINE Floats to_floats(Ints values) {
    return __builtin_convertvector(values, Floats);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c, bool is_fused) {
    return is_fused ? fused(a, b, c) : a * b + c;
}

INLINE void prefetch_bytes(const void *from, size_t size) {
    UNROLLED_FOR (line, (int)divide_up(size, CACHE_LINE))
        __builtin_prefetch((const char *)from + (size_t)line * CACHE_LINE, 0, 2);
}

INLINE Floats load_floats(const float *from) {
    return *(const LooseFloats *)from;
}

INLINE void store_floats(float *to, Floats values) {
    *(LooseFloats *)to = values;
}

INLINE Floats choose(Ints condition, Floats if_true, Floats if_false) {
    return (Floats)((condition & (Ints)if_true) | (~condition & (Ints)if_false));
}

INLINE Floats add_four(const Floats sums[4], bool is_in_order) {
    return is_in_order ? (sums[0] + sums[1]) + (sums[2] + sums[3])
                       : (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Lane i gets the sum of vector i. Halves are added first, unless the last two steps change places. */
INLINE Floats add_across(const Floats *vectors, int n, bool adds_neighbours_first) {
    Floats sums[LANES];

    UNROLLED_FOR (i, n)
        sums[i] = vectors[i];
    UNROLLED_FOR (level, __builtin_ctz((unsigned)n) - 2)
        UNROLLED_FOR (i, n / 2 >> level)
            sums[i] = fold_two(sums[i], sums[i + (n / 2 >> level)], n / 2 >> level);
    if (adds_neighbours_first)
        return fold_two(fold_two(sums[0], sums[1], 1), fold_two(sums[2], sums[3], 1), 2);
    return fold_two(fold_two(sums[0], sums[2], 2), fold_two(sums[1], sums[3], 2), 1);
}

/* A word for each lane. */
typedef int16_t LaneWords __attribute__((vector_size(2 * LANES)));

/* Turns sign-extended E4M3 into the float16 of a 256th of it. Only NaN carries into bit 14. */
INLINE LaneWords e4m3_to_float16(LaneWords values) {
    values = values * 0x80 & ~0x4000;
    return values | ((values + 0x80) & 0x4000);
}
