/* Looks up the weights of the types that have a codebook. An entry has four or eight of them. */
#pragma once

#include "client/kernels/vector.h"

/* A super-block's entries, 16 of each row in a vector. They are indices, or else the codebook's codes. */
typedef struct {
    _Alignas(Words) uint16_t words[SUPER_BLOCK / 4 / 16][2 * LANES];
} Entries;

INLINE int entry_vectors(Format format) {
    return SUPER_BLOCK / format.entry_size / 16;
}

/* A larger table takes longer to go through than its entries take to load one by one. */
INLINE bool takes_codes(Format format) {
    return HAS_WORD_TABLES && format.n_entries <= MOST_CODES;
}

INLINE void entries_set(Format format, Entries *entries, int k, Words indices, const Codebook *codebook) {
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
INLINE Bytes look_up_block(Format format, const Entries *entries, int block, const Codebook *codebook) {
    int first = block * BLOCK / format.entry_size;
    const uint16_t *own = entries->words[first / 16];

    if (takes_codes(format))
        return expand_codes(format, *(const Words *)own, first % 16, codebook);
    return look_up_entries(codebook->quants, format.entry_size, own + first % 16);
}
