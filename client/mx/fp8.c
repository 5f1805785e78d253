#include "client/mx/fp8.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "base/error.h"

#define NAN_ELEMENT 0x7F
#define INFINITE_BITS 0x7F800000U
#define SMALLEST_NORMAL 0x1p-6F

float fp8_elements[256], fp8_scales[256];

static void fill_tables(void) {
    for (int byte = 0; byte < 256; byte++) {
        int exponent = byte >> 3 & 15, fraction = byte & 7;
        float magnitude = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);

        fp8_elements[byte] = (byte & 0x7F) == NAN_ELEMENT ? NAN : byte & 0x80 ? -magnitude : magnitude;
        fp8_scales[byte] = byte == 255 ? NAN : ldexpf(1, byte - 127);
    }
}

void fp8_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, fill_tables);
}

static uint32_t bits_of(float value) {
    uint32_t bits;

    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

/* To nearest, ties to even. `value` is at most 256, or not finite. */
static uint8_t encode(float value) {
    uint32_t sign = bits_of(value) >> 24 & 0x80, bits = bits_of(fabsf(value));
    /* Adding 2^14 leaves the multiples of 2^-9 in the last bits, rounded by the addition itself. */
    uint32_t subnormal = bits_of(fabsf(value) + 0x1p14F) - bits_of(0x1p14F);
    uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);

    return (uint8_t)(sign | (bits >= INFINITE_BITS             ? NAN_ELEMENT
                             : bits < bits_of(SMALLEST_NORMAL) ? subnormal
                                                               : normal));
}

uint8_t fp8_quantise_block(const float values[MX_BLOCK], uint8_t ret[MX_BLOCK]) {
    uint32_t exponent = 7;

    for (size_t i = 0; i < MX_BLOCK; i++)
        exponent = MAX(exponent, bits_of(values[i]) >> 23 & 0xFF);

    uint8_t scale = (uint8_t)(exponent - 7);
    float inverse = fp8_scales[254 - scale];
    for (size_t i = 0; i < MX_BLOCK; i++)
        ret[i] = encode(values[i] * inverse);
    return scale;
}

size_t expertd_mx_row_bytes(size_t hidden) {
    return hidden + 128 * divide_up(hidden, 2048);
}

int expertd_mx_quantize(const float *values, size_t n_tokens, size_t hidden, void *packed) {
    size_t row_bytes = expertd_mx_row_bytes(hidden);

    if (!values || !packed)
        return fail_null_argument();
    if (!hidden || hidden % SCALE_BLOCK)
        return fail(EINVAL, "the hidden size, %zu, is not a positive multiple of %d", hidden, SCALE_BLOCK);
    fp8_init();
    for (uint8_t *row = packed; n_tokens--; row += row_bytes, values += hidden) {
        memset(row + hidden, 0, row_bytes - hidden);
        for (size_t h = 0; h < hidden; h += MX_BLOCK)
            row[packed_scale_offset(hidden, h)] = fp8_quantise_block(values + h, row + h);
    }
    return 0;
}
