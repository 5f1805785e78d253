/* Our declarations of ggml's structures and types, against its real headers and library. */
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include "client/formats/gguf_types.h"
#include "client/llama/ggml_abi.h"
#include "tests/support/unit.h"

#define SAME_FIELD(ours, theirs, field)                                                                      \
    (assert_int_equal(offsetof(ours, field), offsetof(struct theirs, field)),                                \
     assert_int_equal(sizeof(__typeof__(((ours *)0)->field)),                                                \
                      sizeof(__typeof__(((struct theirs *)0)->field))))

/* NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers. */
static void structures_match(void **state) {
    assert_int_equal(sizeof(Tensor) - LONG_NAME, sizeof(struct ggml_tensor) - GGML_MAX_NAME);
    assert_int_equal(SHORT_NAME, GGML_MAX_NAME);
    SAME_FIELD(Tensor, ggml_tensor, type);
    SAME_FIELD(Tensor, ggml_tensor, buffer);
    SAME_FIELD(Tensor, ggml_tensor, ne);
    SAME_FIELD(Tensor, ggml_tensor, nb);
    SAME_FIELD(Tensor, ggml_tensor, op);
    SAME_FIELD(Tensor, ggml_tensor, op_params);
    SAME_FIELD(Tensor, ggml_tensor, flags);
    SAME_FIELD(Tensor, ggml_tensor, src);
    SAME_FIELD(Tensor, ggml_tensor, view_src);
    SAME_FIELD(Tensor, ggml_tensor, data);
    assert_int_equal(offsetof(Tensor, name), offsetof(struct ggml_tensor, name));
    SAME_FIELD(CpuTraits, ggml_type_traits_cpu, from_float);
    SAME_FIELD(CpuTraits, ggml_type_traits_cpu, vec_dot);
    SAME_FIELD(CpuTraits, ggml_type_traits_cpu, vec_dot_type);
    SAME_FIELD(CpuTraits, ggml_type_traits_cpu, nrows);
    assert_int_equal(sizeof(InitParams), sizeof(struct ggml_init_params));
    SAME_FIELD(InitParams, ggml_init_params, mem_size);
    SAME_FIELD(InitParams, ggml_init_params, no_alloc);
}
/* NOLINTEND(bugprone-sizeof-expression) */

static void constants_match(void **state) {
    assert_int_equal(TYPE_F32, GGML_TYPE_F32);
    assert_int_equal(TYPE_I32, GGML_TYPE_I32);
    assert_int_equal(STATUS_FAILED, GGML_STATUS_FAILED);
    assert_int_equal(STATUS_SUCCESS, GGML_STATUS_SUCCESS);
    assert_int_equal(OP_NONE, GGML_OP_NONE);
    assert_int_equal(DEVICE_CPU, GGML_BACKEND_DEVICE_TYPE_CPU);
    assert_int_equal(DEVICE_INTEGRATED, GGML_BACKEND_DEVICE_TYPE_IGPU);
    assert_int_equal(DEVICE_ACCELERATOR, GGML_BACKEND_DEVICE_TYPE_ACCEL);
    assert_int_equal(TYPE_Q4_0, GGML_TYPE_Q4_0);
    assert_int_equal(TYPE_Q8_0, GGML_TYPE_Q8_0);
    assert_int_equal(FLAG_OUTPUT, GGML_TENSOR_FLAG_OUTPUT);
    assert_int_equal(BUFFER_USAGE_COMPUTE, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    assert_int_equal(ALL_THREADS, GGML_N_TASKS_MAX);
}

static void known_types_have_ggmls_sizes(void **state) {
    unsigned n_known = 0;

    for (enum ggml_type number = 0; number < GGML_TYPE_COUNT; number++) {
        GgufType type = gguf_type(number);

        if (!type.block_elements)
            continue;
        assert_int_equal(type.block_elements, ggml_blck_size(number));
        assert_int_equal(type.block_bytes, ggml_type_size(number));
        n_known++;
    }
    assert_true(n_known >= 35);
}

/* Two rows of a table, with a function that was added at `inserted_at`. */
static size_t inserted_at;

static const CpuTraits *changed_traits(int type) {
    static uint64_t rows[2][5];
    const uint64_t usual[] = {(uintptr_t)memcpy, (uintptr_t)memset, type == TYPE_F32 ? TYPE_F32 : TYPE_Q8_0,
                              1};
    uint64_t *row = rows[type != TYPE_F32];

    for (size_t i = 0; i < N_ELEMENTS(usual); i++)
        row[i + (i >= inserted_at)] = usual[i];
    row[inserted_at] = (uintptr_t)memcmp;
    return (const CpuTraits *)row;
}

static void traits_with_another_layout_are_not_used(void **state) {
    for (inserted_at = 0; inserted_at <= 4; inserted_at++)
        assert_int_equal(cpu_traits_are_known(changed_traits), inserted_at == 4);
}

RUN_TESTS(TEST(traits_with_another_layout_are_not_used), TEST(structures_match), TEST(constants_match),
          TEST(known_types_have_ggmls_sizes))
