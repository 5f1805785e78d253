/* How weights are stored, for each type that has kernels, and how rows are quantised to meet them. A
 * weight is d * scale * (quant - bias) - dmin * min.
 *
 * A new type needs a line in EACH_FORMAT and its cases in matmul/unpack.h. If ggml's chain for it has a
 * step that the others lack, that goes in matmul/strips.h or matmul/tiles.h. If it has a codebook, or
 * scales that are not float16, trial.c must know how to write them. The tests go through EACH_FORMAT. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

#define INLINE static inline __attribute__((always_inline))

#define BLOCK 32
#define SUPER_BLOCK 256
#define BLOCKS_PER_SUPER (SUPER_BLOCK / BLOCK)

/* Each type's name and number in GGUF, and then the fields of its Format. */
#define EACH_FORMAT(X)                                                                                       \
    X(Q4_0, 2, .size = 18, .bias = 8, .most = 15)                                                            \
    X(Q4_1, 3, .size = 20, .has_mins = true, .most = 15)                                                     \
    X(Q5_0, 6, .size = 22, .bias = 16, .most = 31)                                                           \
    X(Q5_1, 7, .size = 24, .has_mins = true, .most = 31)                                                     \
    X(IQ4_NL, 20, .size = 18, .is_signed = true)                                                             \
    X(Q8_0, 8, .size = 34, .is_signed = true)                                                                \
    X(MXFP4, 39, .size = 17, .bias = 12, .most = 24)                                                         \
    X(NVFP4, 40, .size = 36, .is_double = true, .bias = 12, .most = 24)                                      \
    X(Q2_0, 42, .size = 18, .is_double = true, .bias = 1, .most = 3)                                         \
    X(Q2_K, 10, .size = 84, .group = 16, .d_at = 80, .has_mins = true, .most = 3)                            \
    X(Q3_K, 11, .size = 110, .group = 16, .d_at = 108, .bias = 4, .most = 7)                                 \
    X(Q4_K, 12, .size = 144, .group = 32, .has_mins = true, .most = 15)                                      \
    X(Q5_K, 13, .size = 176, .group = 32, .has_mins = true, .most = 31)                                      \
    X(Q6_K, 14, .size = 210, .group = 16, .d_at = 208, .bias = 32, .most = 63)                               \
    X(IQ4_XS, 23, .size = 136, .group = 32, .is_signed = true)                                               \
    X(IQ3_S, 21, .size = 110, .group = 32, .bias = 16, .most = 31, CODEBOOK(512, 4, 1))                      \
    X(IQ3_XXS, 18, .size = 98, .group = 32, .bias = 64, .most = 126, CODEBOOK(256, 4, 0.25F))                \
    X(IQ2_S, 22, .size = 82, .group = 16, .bias = 64, .most = 107, CODEBOOK(1024, 8, 0.125F))                \
    X(IQ2_XS, 17, .size = 74, .group = 16, .bias = 64, .most = 107, CODEBOOK(512, 8, 0.125F))                \
    X(IQ2_XXS, 16, .size = 66, .group = 32, .bias = 64, .most = 107, CODEBOOK(256, 8, 0.125F))               \
    X(IQ1_M, 29, .size = 56, .group = 16, .d_at = 48, .bias = 1, .most = 2, CODEBOOK(2048, 8, 0.125F))       \
    X(IQ1_S, 19, .size = 50, .group = 32, .bias = 1, .most = 2, CODEBOOK(2048, 8, 0.125F))                   \
    X(F32, 0, .size = 4, .is_float = true, .d_at = 2)                                                        \
    X(F16, 1, .size = 2, .is_float = true)                                                                   \
    X(BF16, 30, .size = 2, .is_float = true)                                                                 \
    X(F8_E4M3, 43, .size = 1, .is_float = true)

#define CODEBOOK(entries, weights, factor) .n_entries = (entries), .entry_size = (weights), .unit = (factor)

#define FORMAT_ID(name, id, ...) name = (id),
typedef enum { EACH_FORMAT(FORMAT_ID) } WeightType;

typedef struct {
    WeightType type;
    const char *name;
    size_t size; /* of a block, super-block or float; 0 for a type that has no kernel */
    bool is_float;
    bool is_double; /* Two plain blocks are stored as one. */
    int group;      /* The weights that share a scale in a super-block. It is 0 for types of plain blocks. */
    size_t d_at;    /* dmin follows d. A float has no scale, but its top word may be treated as one. */
    bool has_mins;
    bool is_signed; /* Quants fill a signed byte, and so have no room for a bias. */
    int bias, most; /* Otherwise they are 0 to `most`. */

    /* These are for the types that have a codebook. */
    int n_entries, entry_size;
    float unit; /* a factor of every weight */
} Format;

#define FORMAT_CASE(name, id, ...)                                                                           \
    case name:                                                                                               \
        return (Format){name, #name, __VA_ARGS__};

/* For a constant type this folds away, which is how one loop becomes a kernel for each. */
INLINE Format format_of(int type) {
    switch (type) {
        EACH_FORMAT(FORMAT_CASE)
    default:
        return (Format){0};
    }
}

/* Returns how many inputs are quantised together. */
INLINE size_t format_input_block(Format format) {
    return format.group ? SUPER_BLOCK : BLOCK;
}

INLINE size_t format_row_size(Format format, size_t n_inputs) {
    return n_inputs / (format.is_float ? 1 : format_input_block(format) << format.is_double) * format.size;
}

/* Their weights are -1, 0 or 1, plus or minus an eighth. */
INLINE bool is_ternary(Format format) {
    return format.type == IQ1_S || format.type == IQ1_M;
}

/* Returns a block's float16 scale. IQ1_M keeps it in the top nibbles of four words. */
INLINE uint16_t format_get_d(Format format, const uint8_t *block) {
    uint64_t stored = 0;

    memcpy(&stored, block + format.d_at, format.type == IQ1_M ? sizeof(stored) : sizeof(uint16_t));
    /* The product moves each nibble to its place in the top word. */
    return (uint16_t)(format.type == IQ1_M ? (stored >> 12 & 0x000F000F000F000F) * 0x0001001001001000 >> 48
                                           : stored);
}

INLINE void format_set_d(Format format, uint8_t *block, uint16_t d) {
    for (size_t i = 0; format.type == IQ1_M && i < 4; i++) {
        uint8_t *high = block + format.d_at + 2 * i + 1;

        *high = (uint8_t)((*high & 15) | d >> 4 * i << 4);
    }
    if (format.type != IQ1_M)
        memcpy(block + format.d_at, &d, sizeof(d));
}

/* With this taken from each quant, the sum of a block's products fits in 16 bits. */
#define Q4_K_CENTRE 7

/* A row for weights in super-blocks is an array of these. */
typedef struct {
    _Alignas(CACHE_LINE) int8_t quants[SUPER_BLOCK];
    int16_t sums16[SUPER_BLOCK / 16], sums32[SUPER_BLOCK / 32];
    int16_t centres[SUPER_BLOCK / 32]; /* sums32 times -Q4_K_CENTRE */
    float d;
} InputSuperBlock;

/* A row for weights in plain blocks is an array of these, and then one of BlockFactors. */
typedef struct {
    int8_t quants[BLOCK];
    int32_t offsets[BLOCK / 4]; /* These cancel the weights' bias, in the sum of each four products. */
} InputBlock;

typedef struct {
    float d, sum; /* The sum is set only for weights that have mins. */
} BlockFactors;

/* A row for floats is one of floats too. For BF16, the same values follow in that type. */

INLINE int code_bits(Format format) {
    return format.entry_size == 4 ? 4 : 2;
}

/* Where a processor multiplies only unsigned bytes by signed ones, signed quants get this bias. */
#define SIGN_BIAS 128
