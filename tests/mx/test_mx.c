/* What only the C interface shows: the quantiser by itself, and misuse. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/mx/expertd-mx.h"
#include "tests/support/unit.h"

#define SIZE 512
#define ONE 0x38

static uint8_t packed[SIZE + 128];

static float value_of(unsigned code) {
    return code < 8 ? ldexpf(code, -9) : ldexpf(8 + code % 8, (int)(code / 8) - 10);
}

/* Beside 255, which fixes the scale at one. */
static unsigned code_of(float value) {
    float values[SIZE] = {255, value};

    assert_int_equal(expertd_mx_quantize(values, 1, SIZE, packed), 0);
    assert_int_equal(packed[SIZE], 127);
    return packed[1];
}

static void values_round_to_nearest_and_ties_to_even(void **state) {
    for (unsigned code = 0; value_of(code) < 256; code++) {
        float tie = (value_of(code) + value_of(code + 1)) / 2;

        assert_int_equal(code_of(value_of(code)), code);
        assert_int_equal(code_of(-value_of(code)), code | 0x80);
        assert_int_equal(code_of(tie), code + code % 2);
        assert_int_equal(code_of(nextafterf(tie, 0)), code);
        assert_int_equal(code_of(nextafterf(tie, INFINITY)), code + 1);
    }
}

static void each_32_values_have_a_scale_of_their_own(void **state) {
    float values[SIZE];

    for (size_t block = 0; block < SIZE / 32; block++)
        for (size_t i = 0; i < 32; i++)
            values[32 * block + i] = ldexpf(i == 31 * (block % 2) ? 128 : 1, 9 * (int)block - 70);
    expertd_mx_quantize(values, 1, SIZE, packed);
    for (size_t block = 0; block < SIZE / 32; block++) {
        assert_int_equal(packed[SIZE + 32 * (block / 4) + block % 4], 127 + 9 * block - 70);
        assert_int_equal(packed[32 * block + 15], ONE);
    }
}

static void zero_tiny_and_nan_blocks(void **state) {
    float values[SIZE] = {[32] = 0x1p-127F, [64] = NAN, [96] = INFINITY};

    expertd_mx_quantize(values, 1, SIZE, packed);
    assert_memory_equal(packed + SIZE, ((uint8_t[]){0, 0, 248, 248}), 4);
    assert_memory_equal(((uint8_t[]){packed[0], packed[32], packed[64], packed[96]}),
                        ((uint8_t[]){0, ONE, 0x7F, 0x7F}), 4);
}

static void misuse_is_refused_in_words(void **state) {
    static uint8_t elements[SIZE * SIZE];
    static float scales[16], output[SIZE];
    expertd_mx_matrix matrix = {elements, scales};
    expertd_mx_weights weights = {EXPERTD_MX_ROW_MAJOR, SIZE, SIZE, matrix, matrix, matrix};
    expertd_mx_engine *engine = NULL;

    assert_int_equal(expertd_mx_engine_new(3, EXPERTD_MX_BEST_PATH, EXPERTD_MX_BEST_SCHEDULE, &engine), 0);
    size_t size = expertd_mx_mlp_workspace(engine, 1, SIZE, SIZE);
    char *memory = malloc(size + 1);
    expertd_mx_call call = {1, packed, .output = output, .workspace = memory + 1, .workspace_bytes = size};
    assert_int_equal(expertd_mx_mlp(engine, &weights, &call), 0);

    call.workspace_bytes--;
    assert_int_equal(expertd_mx_mlp(engine, &weights, &call), -ENOBUFS);
    call.workspace_bytes++;
    weights.up.scales = NULL;
    assert_int_equal(expertd_mx_mlp(engine, &weights, &call), -EINVAL);
    assert_non_null(strstr(expertd_mx_error(), "of up"));
    weights.intermediate = 500;
    assert_int_equal(expertd_mx_mlp(engine, &weights, &call), -EINVAL);
    assert_non_null(strstr(expertd_mx_error(), "I = 500"));
    free(memory);
    expertd_mx_engine_free(engine);
}

RUN_TESTS(TEST(values_round_to_nearest_and_ties_to_even), TEST(each_32_values_have_a_scale_of_their_own),
          TEST(zero_tiny_and_nan_blocks), TEST(misuse_is_refused_in_words))
