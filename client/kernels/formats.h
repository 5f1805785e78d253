/* The storage types that have kernels. A weight is d * scale * (quant - bias) - dmin * min. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define INLINE static inline __attribute__((always_inline))

#define BLOCK 32
#define SUPER_BLOCK 256
#define BLOCKS_PER_SUPER (SUPER_BLOCK / BLOCK)

/* Each type's name and number in GGUF, and then the fields of its Format. */
#define EACH_FORMAT(X)                                                                                       \
    X(Q4_0, 2, .size = 18, .bias = 8, .most = 15)                                                            \
    X(Q8_0, 8, .size = 34, .is_signed = true)                                                                \
    X(MXFP4, 39, .size = 17, .bias = 12, .most = 24)                                                         \
    X(Q2_K, 10, .size = 84, .group = 16, .d_at = 80, .has_mins = true, .most = 3)                            \
    X(Q3_K, 11, .size = 110, .group = 16, .d_at = 108, .bias = 4, .most = 7)                                 \
    X(Q4_K, 12, .size = 144, .group = 32, .has_mins = true, .most = 15)                                      \
    X(Q5_K, 13, .size = 176, .group = 32, .has_mins = true, .most = 31)                                      \
    X(Q6_K, 14, .size = 210, .group = 16, .d_at = 208, .bias = 32, .most = 63)                               \
    X(IQ4_XS, 23, .size = 136, .group = 32, .is_signed = true)                                               \
    X(IQ3_XXS, 18, .size = 98, .group = 32, .bias = 64, .most = 126, .unit = 0.25F)                          \
    X(IQ2_XXS, 16, .size = 66, .group = 32, .bias = 64, .most = 107, .unit = 0.125F)                         \
    X(IQ1_S, 19, .size = 50, .group = 32, .bias = 1, .most = 2, .unit = 0.125F)

#define FORMAT_ID(name, id, ...) name = (id),
typedef enum { EACH_FORMAT(FORMAT_ID) } WeightType;

typedef struct {
    WeightType type;
    const char *name;
    size_t size; /* of a block or super-block; 0 for a type that has no kernel */
    int group;   /* The weights that share a scale in a super-block. It is 0 for types of plain blocks. */
    size_t d_at; /* dmin follows d. */
    bool has_mins;
    bool is_signed; /* Quants fill a signed byte, and so have no room for a bias. */
    int bias, most; /* Otherwise they are 0 to `most`. */
    float unit;     /* A factor of every weight, in the types that have a codebook. */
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

INLINE size_t format_weights(Format format) {
    return format.group ? SUPER_BLOCK : BLOCK;
}

INLINE size_t format_row_size(Format format, size_t n_inputs) {
    return n_inputs / format_weights(format) * format.size;
}
