#include "client/formats/numbers.h"

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "base/error.h"

const char *number_type_name(NumberType type) {
    return (const char *[]){"BF16", "F16", "F32", "F8_E8M0"}[type];
}

static int expect(const SafetensorsFile *file, const char *name, const TensorShape *shape, bool are_scales,
                  Numbers *ret) {
    const SafeTensor *tensor = safetensors_find(file, name);

    if (!tensor)
        return fail(ENOENT, "%s has no tensor %s", file->path, name);

    /* Writers that predate the type E8M0 store its bytes as U8. */
    const char *type = strcmp(tensor->type, "U8") == 0 ? number_type_name(NUMBER_E8M0) : tensor->type;
    for (ret->type = 0; ret->type <= (are_scales ? NUMBER_E8M0 : NUMBER_F32); ret->type++)
        if (strcmp(type, number_type_name(ret->type)) == 0)
            return safetensors_expect(file, name, tensor->type, shape, &ret->data);
    return fail(EINVAL, "%s: %s has the type %s, not F32, %s", file->path, name, tensor->type,
                are_scales ? "BF16, F16 or F8_E8M0" : "BF16 or F16");
}

int numbers_expect(const SafetensorsFile *file, const char *name, const TensorShape *shape, Numbers *ret) {
    return expect(file, name, shape, false, ret);
}

int numbers_expect_scales(const SafetensorsFile *file, const char *name, const TensorShape *shape,
                          Numbers *ret) {
    return expect(file, name, shape, true, ret);
}

static float widen_half(uint32_t bits) {
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                : ldexpf((float)(exponent ? 1024 + fraction : 2 * fraction), exponent - 25);

    return bits >> 15 ? -size : size;
}

void numbers_widen(Numbers from, size_t count, float *to) {
    const uint8_t *bytes = from.data;

    if (from.type == NUMBER_F32)
        memcpy(to, bytes, count * sizeof(float));
    for (size_t i = 0; from.type == NUMBER_E8M0 && i < count; i++)
        to[i] = bytes[i] == UINT8_MAX ? NAN : ldexpf(1, bytes[i] - 127);
    for (size_t i = 0; from.type <= NUMBER_F16 && i < count; i++) {
        uint32_t bits = bytes[2 * i] | (uint32_t)bytes[2 * i + 1] << 8;

        if (from.type == NUMBER_F16)
            to[i] = widen_half(bits);
        else
            memcpy(&to[i], &(uint32_t){bits << 16}, sizeof(float));
    }
}
