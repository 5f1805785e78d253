/* Sets of small numbers, as arrays of 64-bit words. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t bitmap_words(size_t n_bits) {
    return (n_bits + 63) / 64;
}

static inline bool bitmap_has(const uint64_t *bitmap, size_t bit) {
    return bitmap[bit / 64] >> bit % 64 & 1;
}

static inline void bitmap_add(uint64_t *bitmap, size_t bit) {
    bitmap[bit / 64] |= (uint64_t)1 << bit % 64;
}

static inline void bitmap_remove(uint64_t *bitmap, size_t bit) {
    bitmap[bit / 64] &= ~((uint64_t)1 << bit % 64);
}

/* Removes the lowest bit from a copy of word number `word`, and returns that bit's number in the whole set.
 */
static inline uint32_t bitmap_pop(uint64_t *bits, size_t word) {
    uint32_t bit = (uint32_t)(word * 64) + (uint32_t)__builtin_ctzll(*bits);

    *bits &= *bits - 1;
    return bit;
}
