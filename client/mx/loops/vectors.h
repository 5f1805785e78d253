/* Vectors of LANES floats, in the compiler's own notation, and their conversions. */
#pragma once

#include <string.h>

#include "client/mx/expertd-mx.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float FloatVector __attribute__((vector_size(4 * LANES)));
typedef uint32_t BitsVector __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfVector __attribute__((vector_size(2 * LANES)));

#if LANES == 4
#define ZIP(a, b, o) __builtin_shufflevector(a, b, (o), (o) + 4, (o) + 1, (o) + 5)
#elif LANES == 8
#define ZIP(a, b, o)                                                                                         \
    __builtin_shufflevector(a, b, (o), (o) + 8, (o) + 1, (o) + 9, (o) + 2, (o) + 10, (o) + 3, (o) + 11)
#else
#define ZIP(a, b, o)                                                                                         \
    __builtin_shufflevector(a, b, (o), (o) + 16, (o) + 1, (o) + 17, (o) + 2, (o) + 18, (o) + 3, (o) + 19,    \
                            (o) + 4, (o) + 20, (o) + 5, (o) + 21, (o) + 6, (o) + 22, (o) + 7, (o) + 23)
#endif

INLINE FloatVector load_floats(const void *from) {
    FloatVector values;

    memcpy(&values, from, sizeof(values));
    return values;
}

INLINE void store_floats(void *to, FloatVector values) {
    memcpy(to, &values, sizeof(values));
}

INLINE void transpose(FloatVector rows[LANES]) {
    UNROLLED
    for (size_t span = 1; span < LANES; span *= 2) {
        FloatVector zipped[LANES];

        UNROLLED
        for (size_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLLED
        for (size_t i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

#define CHOOSE(condition, yes, no) (((BitsVector)(condition) & (yes)) | (~(BitsVector)(condition) & (no)))

/* Rounds to a 16-bit type, to nearest with ties to even. */
INLINE BitsVector narrow(FloatVector values, expertd_mx_type type) {
    BitsVector bits = (BitsVector)values, size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;

    if (type == EXPERTD_MX_BF16)
        return CHOOSE(size > 0x7F800000, sign | 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);

    /* Adding a half leaves the multiples of 2^-24 in the last bits. */
    BitsVector subnormal = (BitsVector)((FloatVector)size + 0.5F) - 0x3F000000;
    BitsVector normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    BitsVector finite = CHOOSE(size < 0x38800000, subnormal, normal);
    return sign | CHOOSE(size < 0x47800000, finite, 0x7C00 | ((BitsVector)(size > 0x7F800000) & 0x200));
}

INLINE FloatVector widen(BitsVector bits, expertd_mx_type type) {
    if (type == EXPERTD_MX_BF16)
        return (FloatVector)(bits << 16);

    BitsVector size = bits & 0x7FFF, subnormal = (BitsVector)((FloatVector)(size + 0x3F000000) - 0.5F);
    BitsVector finite = CHOOSE(size < 0x400, subnormal, (size << 13) + (112 << 23));
    return (FloatVector)((bits & 0x8000) << 16 | CHOOSE(size < 0x7C00, finite, size << 13 | 0x7F800000));
}

INLINE FloatVector load_as(const void *array, size_t index, expertd_mx_type type) {
    HalfVector bits;

    if (type == EXPERTD_MX_F32)
        return load_floats((const char *)array + index * sizeof(float));
    memcpy(&bits, (const char *)array + index * sizeof(uint16_t), sizeof(bits));
    return widen(__builtin_convertvector(bits, BitsVector), type);
}

INLINE void store_as(void *array, size_t index, expertd_mx_type type, FloatVector values) {
    if (type == EXPERTD_MX_F32) {
        store_floats((char *)array + index * sizeof(float), values);
        return;
    }

    HalfVector bits = __builtin_convertvector(narrow(values, type), HalfVector);
    memcpy((char *)array + index * sizeof(uint16_t), &bits, sizeof(bits));
}
