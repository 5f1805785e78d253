/* Turns each type's stored bytes into quants and scales, a vector at a time. No load leaves its block. */
#pragma once

#include "client/kernels/vector.h"

#define NO_BYTE 0x80

/* What a super-block's eight blocks share. */
typedef struct {
    /* A word for each group. A row has 16, or the same 8 in both halves. IQ1_S's mins are in eighths. */
    Words scales, mins;
    Bytes signs;                                    /* a bit for each weight, in IQ2_XXS and IQ3_XXS */
    _Alignas(Bytes) uint16_t entries[2][2 * LANES]; /* of the codebook, in IQ1_S */
} Header;

/* Moves `width` bits of each byte from bit `from` to bit `to`, and clears the rest. */
INLINE Bytes move_bits(Bytes bytes, int from, int to, int width) {
    UnsignedWords words = (UnsignedWords)bytes;

    return (Bytes)(from > to ? words >> (from - to) : words << (to - from)) &
           (uint8_t)(((1 << width) - 1) << to);
}

/* Each word gets the byte of its half that it names. */
INLINE Words pick_bytes(Bytes bytes, Words indices) {
    return (Words)shuffle_bytes(bytes, (Bytes)((UnsignedWords)indices | NO_BYTE << 8));
}

/* Each word gets the word of its half that it names. */
INLINE Words pick_words(Words words, Words indices) {
    return (Words)shuffle_bytes((Bytes)words, (Bytes)(indices * 0x0202 + 0x0100));
}

/* Makes a row's words of the 16 bytes in each of its halves. */
INLINE Words widen(Bytes halves) {
    return pick_bytes(halves, (Words){EACH_ROW(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)});
}

/* Returns the low nibbles of 16 bytes, and then the high ones. */
INLINE Bytes load_nibbles(Rows rows, size_t at) {
    return (Bytes)((UnsignedInts)load_halves(rows, at) >> (UnsignedInts){EACH_ROW(0, 0, 0, 0, 4, 4, 4, 4)}) &
           15;
}

/* Scales and mins have six bits. Those of the last four blocks are a nibble and two spare bits of the rest.
 */
INLINE void unpack_q4_k_header(Header *header, Rows rows) {
    const Words eight = {EACH_HALF(0, 1, 2, 3, 4, 5, 6, 7)};
    Words stored = (Words)load_halves(rows, 0);
    UnsignedInts low = (UnsignedInts)pick_words(stored, (Words){EACH_HALF(2, 3, 6, 7, 4, 5, 6, 7)});
    UnsignedInts high = (UnsignedInts)pick_words(stored, (Words){EACH_HALF(2, 3, 2, 3, 4, 5, 4, 5)});

    low = low >> (UnsignedInts){EACH_HALF(0, 0, 0, 4)} &
          (UnsignedInts){EACH_HALF(0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F)};
    high = high >> 2 & (UnsignedInts){EACH_HALF(0, 0x30303030, 0, 0x30303030)};
    header->scales = pick_bytes((Bytes)(low | high), eight);
    header->mins = pick_bytes((Bytes)(low | high), eight + 8);
}

INLINE Words unpack_q3_k_scales(Rows rows) {
    Bytes stored = load_halves(rows, 94);
    Ints low = (Ints)pick_bytes(stored, (Words){EACH_HALF(2, 3, 4, 5, 6, 7, 8, 9)});
    Ints high = (Ints)pick_bytes(stored, (Words){EACH_HALF(10, 11, 12, 13, 10, 11, 12, 13)});

    low >>= (Ints){EACH_ROW(0, 0, 0, 0, 4, 4, 4, 4)};
    high <<= (Ints){EACH_ROW(6, 6, 4, 4, 2, 2, 0, 0)};
    return (((Words)low & 15) | ((Words)high >> 2 & 0x30)) - 32;
}

/* Products stand in for shifts that differ from word to word, which AVX2 lacks. */
INLINE Words unpack_iq4_xs_scales(Rows rows) {
    Bytes stored = load_halves(rows, 0);
    UnsignedWords low = (UnsignedWords)pick_bytes(stored, (Words){EACH_HALF(4, 4, 5, 5, 6, 6, 7, 7)});
    UnsignedWords high = (UnsignedWords)pick_words((Words)stored, (Words){0} + 1);

    low *= (UnsignedWords){EACH_HALF(16, 1, 16, 1, 16, 1, 16, 1)};
    high *= (UnsignedWords){EACH_HALF(1 << 14, 1 << 12, 1 << 10, 1 << 8, 1 << 6, 1 << 4, 1 << 2, 1)};
    return (Words)((low >> 4 & 15) | (high >> 10 & 0x30)) - 32;
}

/* Each block's lane has four times seven signs, and then a scale. An eighth sign makes the parity even. */
INLINE void unpack_signs_and_scales(Header *header, UnsignedInts stored) {
    const Bytes parity = (Bytes){EACH_HALF(0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0)} * 0x80;
    Bytes signs = (Bytes)((stored & 0x7F) | (stored << 1 & 0x7F00) | (stored << 2 & 0x7F0000) |
                          (stored << 3 & 0x7F000000));
    Words scales = pick_words((Words)(stored >> 27 | 1), (Words){EACH_HALF(0, 2, 4, 6, 0, 2, 4, 6)});

    header->signs = signs | shuffle_bytes(parity, (signs ^ (Bytes)((UnsignedWords)signs >> 4)) & 15);
    header->scales = (Words)shuffle_lanes((Ints)scales, (Ints){EACH_HALF(0, 1, 4, 5)});
}

/* IQ2_XXS keeps those lanes between its entries. */
INLINE UnsignedInts load_odd_lanes(Rows rows, size_t at) {
    Longs mixed = (Longs)load_rows(rows, at) >> 32 | ((Longs)load_rows(rows, at + 32) & 0xFFFFFFFF00000000);

    return (UnsignedInts)shuffle_lanes((Ints)mixed, (Ints){EACH_ROW(0, 2, 4, 6, 1, 3, 5, 7)});
}

/* Each block's word has the three high bits of its four entries, a scale, and the sign of its min. */
INLINE void unpack_iq1_s_header(Header *header, Rows rows) {
    Words stored = (Words)load_halves(rows, 34), is_negative = stored >> 15;

    header->scales = (stored >> 11 & 15) | 1;
    header->mins = (header->scales ^ is_negative) - is_negative;
    UNROLLED_FOR (k, 2) {
        const Words blocks = {EACH_ROW(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3)};
        UnsignedWords high = (UnsignedWords)pick_words(stored, blocks + (int16_t)(4 * k));

        high *=
            (UnsignedWords){EACH_HALF(1 << 13, 1 << 10, 1 << 7, 1 << 4, 1 << 13, 1 << 10, 1 << 7, 1 << 4)};
        *(UnsignedWords *)header->entries[k] =
            (UnsignedWords)widen(load_halves(rows, 2 + 16 * k)) | (high >> 5 & 0x700);
    }
    /* Loading them from memory is quicker than taking them out of registers. */
    __asm__("" : "+m"(header->entries));
}

INLINE void unpack_header(Format format, Header *header, Rows rows) {
    switch (format.type) {
    case Q2_K:
        header->scales = widen(load_halves(rows, 0)) & 15;
        header->mins = widen(load_halves(rows, 0)) >> 4;
        break;
    case Q3_K:
        header->scales = unpack_q3_k_scales(rows);
        break;
    case Q6_K:
        header->scales = (Words)((UnsignedWords)widen(load_halves(rows, 192)) << 8) >> 8;
        break;
    case IQ4_XS:
        header->scales = unpack_iq4_xs_scales(rows);
        break;
    case IQ3_XXS:
        unpack_signs_and_scales(header, (UnsignedInts)load_rows(rows, 66));
        break;
    case IQ2_XXS:
        unpack_signs_and_scales(header, load_odd_lanes(rows, 2));
        break;
    case IQ1_S:
        unpack_iq1_s_header(header, rows);
        break;
    default:
        unpack_q4_k_header(header, rows);
    }
}

/* Returns the scale of each two weights of a block. */
INLINE Words block_scales(Format format, const Header *header, int block) {
    const Words second_half = {EACH_ROW(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1)};

    if (format.group == BLOCK)
        return pick_words(header->scales, (Words){0} + (int16_t)block);

    Ints four_blocks = shuffle_lanes((Ints)header->scales, (Ints){EACH_HALF(0, 1, 2, 3)} + block / 4 * 4);
    return pick_words((Words)four_blocks, second_half + (int16_t)(block % 4 * 2));
}

/* Returns a block's four entries of eight quants. */
INLINE Bytes look_up_eights(Format format, const Header *header, Rows rows, int block,
                            const uint8_t *codebook) {
    Longs quants = {0};

    UNROLLED_FOR (i, LANES / 2) {
        size_t row = (size_t)i / 4;
        size_t entry = format.type == IQ1_S ? header->entries[block / 4][16 * row + block % 4 * 4 + i % 4]
                                            : rows.first[row * rows.stride + 2 + 8 * block + i % 4];

        quants[i] = ((const uint64_t *)codebook)[entry];
    }
    return (Bytes)quants;
}

INLINE bool has_signs(Format format) {
    return format.type == IQ3_XXS || format.type == IQ2_XXS;
}

INLINE Bytes look_up_magnitudes(Format format, const Header *header, Rows rows, int block,
                                const uint8_t *codebook) {
    if (format.type == IQ3_XXS)
        return (Bytes)look_up_lanes((const int32_t *)codebook, rows, 2 + 8 * block);
    return look_up_eights(format, header, rows, block, codebook);
}

INLINE Bytes apply_signs(const Header *header, int block, Bytes values) {
    const uint64_t bytes = 0x0101010101010101;
    Bytes four = (Bytes)shuffle_lanes((Ints)header->signs, (Ints){0} + block);
    Bytes flags = shuffle_bytes(four, (Bytes)(Longs){EACH_ROW(0, bytes, 2 * bytes, 3 * bytes)});

    return negate_where(values, flags, (Bytes)((Longs){0} + 0x8040201008040201));
}

/* Returns the quants of one block of a super-block. */
INLINE Bytes unpack_quants(Format format, const Header *header, Rows rows, int block,
                           const uint8_t *codebook) {
    const Bytes iq4_values = {
        EACH_HALF(0x81, 0x98, 0xAD, 0xBF, 0xCF, 0xDD, 0xEA, 0xF6, 1, 13, 25, 38, 53, 69, 89, 113)};

    switch (format.type) {
    case Q2_K:
        return move_bits(load_rows(rows, 16 + block / 4 * 32), block % 4 * 2, 0, 2);
    case Q3_K:
        return move_bits(load_rows(rows, 32 + block / 4 * 32), block % 4 * 2, 0, 2) |
               move_bits(load_rows(rows, 0), block, 2, 1);
    case Q4_K:
        return move_bits(load_rows(rows, 16 + block / 2 * 32), block % 2 * 4, 0, 4);
    case Q5_K:
        return move_bits(load_rows(rows, 48 + block / 2 * 32), block % 2 * 4, 0, 4) |
               move_bits(load_rows(rows, 16), block, 4, 1);
    case Q6_K:
        return move_bits(load_rows(rows, block / 4 * 64 + block % 2 * 32), block % 4 / 2 * 4, 0, 4) |
               move_bits(load_rows(rows, 128 + block / 4 * 32), block % 4 * 2, 4, 2);
    case IQ4_XS:
        return shuffle_bytes(iq4_values, load_nibbles(rows, 8 + 16 * block));
    case IQ3_XXS:
    case IQ2_XXS:
        return apply_signs(header, block, look_up_magnitudes(format, header, rows, block, codebook)) +
               (uint8_t)format.bias;
    default:
        return look_up_eights(format, header, rows, block, codebook);
    }
}

/* The rest is for the types of plain blocks. */

INLINE Bytes unpack_plain_quants(Format format, Rows rows) {
    /* Twice the value of each FP4, plus the bias. */
    const Bytes fp4_values = {EACH_HALF(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)};

    if (format.type == MXFP4)
        return shuffle_bytes(fp4_values, load_nibbles(rows, 1));
    return format.type == Q4_0 ? load_nibbles(rows, 2) : load_rows(rows, 2);
}

#define POWERS_4(x) (x), (x)*2, (x)*4, (x)*8
#define POWERS_16(x) POWERS_4(x), POWERS_4((x)*0x1p4), POWERS_4((x)*0x1p8), POWERS_4((x)*0x1p12)
#define POWERS_64(x) POWERS_16(x), POWERS_16((x)*0x1p16), POWERS_16((x)*0x1p32), POWERS_16((x)*0x1p48)

INLINE Floats unpack_plain_d(Format format, Rows rows) {
    /* Half the value of each E8M0. */
    static const float powers[] = {POWERS_64(0x1p-128), POWERS_64(0x1p-64), POWERS_64(1.0),
                                   POWERS_64(0x1p64)};
    const float *d[VECTOR_ROWS];

    if (format.type != MXFP4)
        return load_float16(rows, 0);
    UNROLLED_FOR (row, VECTOR_ROWS)
        d[row] = &powers[rows.first[row * rows.stride]];
    return spread_floats(d);
}
