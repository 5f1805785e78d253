/* The types in which checkpoints store scales, routers and hidden states. */
#pragma once

#include "client/formats/safetensors.h"

/* The first three have the numbers of expertd_mx_type. */
typedef enum { NUMBER_BF16, NUMBER_F16, NUMBER_F32, NUMBER_E8M0 } NumberType;

typedef struct {
    const void *data;
    NumberType type;
} Numbers;

const char *number_type_name(NumberType type);

/* The data of a tensor that must have this shape, and a type of floats. */
int numbers_expect(const SafetensorsFile *file, const char *name, const TensorShape *shape, Numbers *ret);
/* The same for scales, which may also be powers of two in a byte. */
int numbers_expect_scales(const SafetensorsFile *file, const char *name, const TensorShape *shape,
                          Numbers *ret);

/* This is exact. The numbers need not be aligned. */
void numbers_widen(Numbers from, size_t count, float *to);
