/* Turns each type's stored bytes into quants and scales, a vector at a time. No load leaves its block. */
#pragma once

#include "client/kernels/vector/vector.h"

/* A super-block's entries, 16 of each row in a vector. They are indices, or else the codebook's codes.
 * An entry has four or eight weights. */
typedef struct {
    _Alignas(Words) uint16_t words[SUPER_BLOCK / 4 / 16][2 * LANES];
} EntryIndices;

INLINE int entry_vectors(Format format) {
    return SUPER_BLOCK / format.entry_size / 16;
}

/* A code is an entry packed into 16 bits, so that the table can be searched by permuting registers. */
INLINE bool takes_codes(Format format) {
    return HAS_WORD_TABLES && format.n_entries <= MOST_CODES;
}

INLINE void entries_set(Format format, EntryIndices *entries, int k, Words indices,
                        const Codebook *codebook) {
    *(Words *)entries->words[k] =
        takes_codes(format) ? look_up_words(codebook->codes, format.n_entries, indices) : indices;
    /* Loading them from memory is quicker than taking them out of registers. */
    if (!takes_codes(format))
        __asm__("" : "+m"(entries->words[k]));
}

/* Each code goes to the words of its entry, and each of those shifts its own two fields into place. */
INLINE Bytes expand_codes(Format format, Words codes, int first, const Codebook *codebook) {
    const Words places = {EACH_ROW(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)};
    const int16_t pairs = (int16_t)(format.entry_size / 2), bits = (int16_t)code_bits(format);
    UnsignedWords own = (UnsignedWords)shuffle_words(codes, places / pairs + (int16_t)first);

    own >>= (UnsignedWords)(places % pairs * bits);
    return shuffle_bytes(repeat_half(codebook->levels), (Bytes)own & (uint8_t)((1 << bits) - 1));
}

/* Returns the weights of one block, without their signs. */
INLINE Bytes look_up_block(Format format, const EntryIndices *entries, int block, const Codebook *codebook) {
    int first = block * BLOCK / format.entry_size;
    const uint16_t *own = entries->words[first / 16];

    if (takes_codes(format))
        return expand_codes(format, *(const Words *)own, first % 16, codebook);
    return look_up_entries(codebook->quants, format.entry_size, own + first % 16);
}

#define NO_BYTE 0x80

/* What a super-block's eight blocks share. */
typedef struct {
    /* A word for each group. A row has 16, or the same 8 in both halves. IQ1_S's mins are in eighths. */
    Words scales, mins;
    Bytes signs; /* a bit for each weight, in the IQ2 and IQ3 types */
    EntryIndices entries;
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

/* Scales and mins have six bits. The last four blocks' are a nibble and two spare bits of the rest. */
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

/* Each byte has seven signs. An eighth makes the parity even. */
INLINE Bytes complete_signs(Bytes signs) {
    const Bytes parity = (Bytes){EACH_HALF(0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0)} * 0x80;

    return signs | shuffle_bytes(parity, (signs ^ (Bytes)((UnsignedWords)signs >> 4)) & 15);
}

/* Each block's lane has four times seven signs, and then a scale. */
INLINE void unpack_signs_and_scales(Header *header, UnsignedInts stored) {
    Words scales = pick_words((Words)(stored >> 27 | 1), (Words){EACH_HALF(0, 2, 4, 6, 0, 2, 4, 6)});

    header->signs = complete_signs((Bytes)((stored & 0x7F) | (stored << 1 & 0x7F00) |
                                           (stored << 2 & 0x7F0000) | (stored << 3 & 0x7F000000)));
    header->scales = (Words)shuffle_lanes((Ints)scales, (Ints){EACH_HALF(0, 1, 4, 5)});
}

/* They are above the index in each entry's word. */
INLINE Bytes unpack_iq2_xs_signs(Rows rows) {
    const Bytes sorted = {EACH_HALF(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)};
    UnsignedWords both =
        (UnsignedWords)load_rows(rows, 2) >> 9 | ((UnsignedWords)load_rows(rows, 34) >> 1 & 0x7F00);

    return complete_signs((Bytes)shuffle_lanes((Ints)shuffle_bytes((Bytes)both, sorted),
                                               (Ints){EACH_ROW(0, 1, 4, 5, 2, 3, 6, 7)}));
}

/* Each nibble n of the named bytes stands for 2n + 1. */
INLINE Words unpack_odd_scales(Bytes stored, Words bytes) {
    return (pick_bytes(stored, bytes) * (Words){EACH_HALF(16, 1, 16, 1, 16, 1, 16, 1)} >> 3 & 31) | 1;
}

INLINE Words unpack_iq1_m_scales(Rows rows) {
    const Words words = {EACH_ROW(4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7)};
    UnsignedWords stored = (UnsignedWords)pick_words((Words)load_halves(rows, 40), words);

    stored *= (UnsignedWords){EACH_HALF(1 << 13, 1 << 10, 1 << 7, 1 << 4, 1 << 13, 1 << 10, 1 << 7, 1 << 4)};
    return (Words)(stored >> 12 | 1);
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
}

/* Returns the high bits of the `k`th 16 indices. Products move each word's own to bit 8. */
INLINE UnsignedWords unpack_high_bits(Format format, Rows rows, int k) {
    const Words places = {EACH_ROW(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)};
    const Words numbers = places + (int16_t)(16 * k);

    switch (format.type) {
    case IQ3_S:
        return (UnsignedWords)pick_bytes(load_halves(rows, 66), numbers / 8) *
               (UnsignedWords){EACH_HALF(256, 128, 64, 32, 16, 8, 4, 2)};
    case IQ2_S:
        return (UnsignedWords)pick_bytes(load_halves(rows, 66), numbers / 4) *
               (UnsignedWords){EACH_HALF(256, 64, 16, 4, 256, 64, 16, 4)};
    case IQ1_M:
        return (UnsignedWords)pick_bytes(load_halves(rows, 32), numbers / 2) *
               (UnsignedWords){EACH_HALF(256, 16, 256, 16, 256, 16, 256, 16)};
    case IQ1_S:
        return (UnsignedWords)pick_words((Words)load_halves(rows, 34), numbers / 4) *
                   (UnsignedWords){
                       EACH_HALF(1 << 13, 1 << 10, 1 << 7, 1 << 4, 1 << 13, 1 << 10, 1 << 7, 1 << 4)} >>
               5;
    default:
        return (UnsignedWords){0};
    }
}

/* Returns the `k`th 16 indices into the codebook. */
INLINE Words unpack_indices(Format format, Rows rows, int k) {
    if (format.type == IQ2_XS)
        return (Words)load_rows(rows, 2 + 32 * (size_t)k) & (int16_t)(format.n_entries - 1);
    if (format.type == IQ2_XXS)
        return pick_bytes(load_rows(rows, 2 + 32 * (size_t)k), (Words){EACH_HALF(0, 1, 2, 3, 8, 9, 10, 11)});
    return widen(load_halves(rows, (format.type == IQ1_M ? 0 : 2) + 16 * (size_t)k)) |
           (Words)(unpack_high_bits(format, rows, k) & (uint16_t)(format.n_entries - 256));
}

INLINE void unpack_header(Format format, Header *header, Rows rows, const Codebook *codebook) {
    const Words last_eight_bytes = {EACH_ROW(8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15)};

    UNROLLED_FOR (k, format.n_entries ? entry_vectors(format) : 0)
        entries_set(format, &header->entries, k, unpack_indices(format, rows, k), codebook);
    switch (format.type) {
    case IQ3_S:
        header->signs = load_rows(rows, 74);
        header->scales =
            unpack_odd_scales(load_halves(rows, 94), (Words){EACH_HALF(12, 12, 13, 13, 14, 14, 15, 15)});
        break;
    case IQ2_S:
        header->signs = load_rows(rows, 34);
        header->scales = unpack_odd_scales(load_halves(rows, 66), last_eight_bytes);
        break;
    case IQ2_XS:
        header->signs = unpack_iq2_xs_signs(rows);
        header->scales = unpack_odd_scales(load_halves(rows, 58), last_eight_bytes);
        break;
    case IQ1_M:
        header->scales = unpack_iq1_m_scales(rows);
        break;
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

INLINE bool has_signs(Format format) {
    return format.n_entries && !is_ternary(format);
}

/* Each weight of a block of IQ1_M gets 0 if an eighth is taken from it, and 2 if one is added. */
INLINE Bytes unpack_eighths(Rows rows, int block) {
    const uint64_t bytes = 0x0101010101010101;
    Bytes flags = shuffle_bytes(load_halves(rows, 32),
                                (Bytes)(Longs){EACH_ROW(0, 0, bytes, bytes)} + (uint8_t)(2 * block));

    return (Bytes)((flags & (Bytes)(Longs){EACH_HALF(0x08 * bytes, 0x80 * bytes)}) == 0) & 2;
}

INLINE Floats unpack_d(Format format, Rows rows) {
    uint16_t d[VECTOR_ROWS];

    if (format.type != IQ1_M)
        return load_float16(rows, format.d_at);
    UNROLLED_FOR (row, VECTOR_ROWS)
        d[row] = format_get_d(format, rows.first + row * rows.stride);
    return load_float16((Rows){(const uint8_t *)d, sizeof(*d)}, 0);
}

INLINE Bytes look_up_iq4(Bytes nibbles) {
    const Bytes values = {
        EACH_HALF(0x81, 0x98, 0xAD, 0xBF, 0xCF, 0xDD, 0xEA, 0xF6, 1, 13, 25, 38, 53, 69, 89, 113)};

    return shuffle_bytes(values, nibbles);
}

INLINE Bytes apply_signs(const Header *header, int block, Bytes values) {
    const uint64_t bytes = 0x0101010101010101;
    Bytes four = (Bytes)shuffle_lanes((Ints)header->signs, (Ints){0} + block);
    Bytes flags = shuffle_bytes(four, (Bytes)(Longs){EACH_ROW(0, bytes, 2 * bytes, 3 * bytes)});

    return negate_where(values, flags, (Bytes)((Longs){0} + 0x8040201008040201));
}

/* Returns the quants of one block of a super-block. */
INLINE Bytes unpack_quants(Format format, const Header *header, Rows rows, int block,
                           const Codebook *codebook) {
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
        return look_up_iq4(load_nibbles(rows, 8 + 16 * block));
    case IQ1_M:
    case IQ1_S:
        return look_up_block(format, &header->entries, block, codebook);
    default:
        return apply_signs(header, block, look_up_block(format, &header->entries, block, codebook)) +
               (uint8_t)format.bias;
    }
}

/* The rest is for the types of plain blocks. */

/* The four bytes before the nibbles have each weight's fifth bit. */
INLINE Bytes unpack_five_bits(Rows rows, size_t at) {
    const uint64_t bytes = 0x0101010101010101;
    Bytes flags =
        shuffle_bytes(load_halves(rows, at), (Bytes)(Longs){EACH_ROW(0, bytes, 2 * bytes, 3 * bytes)});

    return add_where(load_nibbles(rows, at + 4), flags, (Bytes)((Longs){0} + 0x8040201008040201),
                     splat_byte(16));
}

/* Each byte has four neighbours. Their fields go to a byte each, and then all to its low nibble. */
INLINE Bytes unpack_two_bits(Rows rows, int block) {
    const Ints lanes = {EACH_ROW(0, 1, 2, 3, 4, 5, 6, 7)};
    UnsignedInts fields =
        (UnsignedInts)shuffle_bytes(load_halves(rows, 2), (Bytes)((lanes + 8 * block) * 0x01010101)) &
        0xC0300C03;

    return shuffle_bytes((Bytes){EACH_HALF(0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0)},
                         (Bytes)(fields | fields >> 4) & 15);
}

/* `block` says which of a double block's two is meant. */
INLINE Bytes unpack_plain_quants(Format format, Rows rows, int block) {
    /* Twice the value of each FP4, plus the bias. */
    const Bytes fp4_values = {EACH_HALF(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)};
    size_t at = format.has_mins ? 4 : 2;

    switch (format.type) {
    case MXFP4:
        return shuffle_bytes(fp4_values, load_nibbles(rows, 1));
    case NVFP4:
        return shuffle_bytes(fp4_values,
                             (Bytes)shuffle_lanes((Ints)load_nibbles(rows, 4 + 16 * (size_t)block),
                                                  (Ints){EACH_ROW(0, 1, 4, 5, 2, 3, 6, 7)}));
    case Q2_0:
        return unpack_two_bits(rows, block);
    case IQ4_NL:
        return look_up_iq4(load_nibbles(rows, at));
    case Q5_0:
    case Q5_1:
        return unpack_five_bits(rows, at);
    case Q8_0:
        return load_rows(rows, at);
    default:
        return load_nibbles(rows, at);
    }
}

/* Returns half of each of NVFP4's four scales, which are E4M3 whose sign is ignored and whose NaN is zero. A
 * subnormal one is made from normal floats, as some processors are very slow with others. */
INLINE Floats unpack_nvfp4_scales(Rows rows) {
    Ints stored = (Ints)shuffle_bytes(load_halves(rows, 0),
                                      (Bytes)((UnsignedInts){EACH_HALF(0, 1, 2, 3)} | 0x80808000));
    Floats normal = (Floats)(((stored & 0x7F) + (119 << 3)) << 20);

    return (Floats)((Ints)choose(normal < 0x1p-7F, normal + normal - 0x1p-7F, normal) & (stored != 0x7F));
}

#define POWERS_4(x) (x), (x)*2, (x)*4, (x)*8
#define POWERS_16(x) POWERS_4(x), POWERS_4((x)*0x1p4), POWERS_4((x)*0x1p8), POWERS_4((x)*0x1p12)
#define POWERS_64(x) POWERS_16(x), POWERS_16((x)*0x1p16), POWERS_16((x)*0x1p32), POWERS_16((x)*0x1p48)

INLINE Floats unpack_plain_d(Format format, Rows rows, int block) {
    /* Half the value of each E8M0. */
    static const float powers[] = {POWERS_64(0x1p-128), POWERS_64(0x1p-64), POWERS_64(1.0),
                                   POWERS_64(0x1p64)};
    const float *d[VECTOR_ROWS];

    if (format.type == NVFP4)
        return (Floats)shuffle_lanes((Ints)unpack_nvfp4_scales(rows),
                                     (Ints){EACH_ROW(0, 0, 0, 0, 1, 1, 1, 1)} + 2 * block);
    if (format.type != MXFP4)
        return load_float16(rows, 0);
    UNROLLED_FOR (row, VECTOR_ROWS)
        d[row] = &powers[rows.first[row * rows.stride]];
    return spread_floats(d);
}
