/* Compares every kernel with the CPU backend of ggml that $GGML_CPU names. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/kernels/formats.h"
#include "client/kernels/trial.h"
#include "tests/kernels/kernel_testing.h"

#define MOST_ROWS 260

#define LIST_TYPE(name, ...) name,
static const WeightType types[] = {EACH_FORMAT(LIST_TYPE)};

/* Returns whether the kernels took every row. */
static bool multiply(const KernelPlan *plan, const Product *product) {
    bool is_taken = true;
    size_t size = kernel_input_size(plan);
    Guarded quantised = guarded_new(product->n_rows * size);
    const void *inputs[MOST_ROWS];
    float *outputs[MOST_ROWS];

    for (uint32_t row = 0; row < product->n_rows; row++) {
        void *to = (char *)quantised.bytes + row * size;

        is_taken &= kernel_quantise(plan, product->inputs + row * plan->n_inputs, to);
        inputs[row] = to;
        outputs[row] = product->outputs + row * product->n_outputs;
    }

    /* The later outputs go first, so that a job which wrote past its end would show. */
    size_t middle = align_down(product->n_outputs / 2, KERNEL_OUTPUTS);
    kernel_multiply(
        plan, &(KernelJob){product->weights, middle, product->n_outputs, product->n_rows, inputs, outputs});
    kernel_multiply(plan, &(KernelJob){product->weights, 0, middle, product->n_rows, inputs, outputs});
    guarded_free(quantised);
    return is_taken;
}

static void fill_block(uint64_t *random, Format format, bool is_extreme, uint8_t *block) {
    static const uint8_t fillers[] = {0, 0xFF, 0x80, 0x7F, 0x88, 0x77},
                         exponents[] = {0, 1, 2, 100, 127, 200, 254, 255};
    /* Zeros, subnormals, the smallest normal, one, the largest, infinities and a NaN. The last are for BF16.
     */
    static const uint16_t scales[] = {0,      0x8000, 1,      0x83FF, 0x0400, 0x3C00, 0x7BFF, 0xFBFF,
                                      0x7C00, 0xFC00, 0x7E00, 0x8080, 0x7F7F, 0xFF80, 0x7F81};

    for (size_t i = 0; i < format.size; i++)
        block[i] = (uint8_t)random_below(random, 256);
    if (is_extreme && random_below(random, 2))
        memset(block, PICK(random, fillers), format.size);
    if (format.type == MXFP4) {
        block[0] = is_extreme ? PICK(random, exponents) : 118 + block[0] % 8;
        return;
    }
    /* Any byte is one of NVFP4's scales, and all but F8's NaN give finite results. */
    if (format.type == F8_E4M3 && !is_extreme && (block[0] & 0x7F) == 0x7F)
        block[0]--;
    if (format.type == NVFP4 || format.type == F8_E4M3)
        return;
    for (size_t i = 0; i <= format.has_mins; i++) {
        uint16_t scale =
            is_extreme ? PICK(random, scales) : (random_below(random, 1 << 16) & 0x8FFF) | 0x2000;

        format_set_d(format, block + i * sizeof(scale), scale);
    }
}

static void fill_input_block(uint64_t *random, bool is_extreme, size_t n, float *to) {
    static const float sizes[] = {0, 1e-44F, 1e-38F, 1e-30F, 1e-6F, 1, 8e6F, 1e20F};
    float size = is_extreme ? PICK(random, sizes) : 3;
    uint32_t form = is_extreme ? random_below(random, 4) : 0;

    for (size_t i = 0; i < n; i++) {
        float value = (float)random_below(random, 1 << 24) * 0x1p-23F - 1;

        to[i] = size * (form == 0 ? value : form == 1 ? copysignf(1, value) : form == 2 ? 1 : -1);
    }
}

static void spoil_a_few(uint64_t *random, size_t n, float *inputs) {
    /* Infinities, and NaNs with and without a payload. */
    static const uint32_t values[] = {0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00000, 0x7FFFE000, 0xFFC00055};

    for (int i = 0; i < 3; i++)
        memcpy(inputs + random_below(random, (uint32_t)n), &PICK(random, values), sizeof(float));
}

/* One block in `rarity` is extreme, or none if that is 0. Returns how many results were finite and not zero.
 */
static size_t check_case(uint64_t *random, const KernelPlan *plan, const Reference *reference,
                         uint32_t n_rows, uint32_t rarity, bool is_spoilt) {
    Format format = format_of(plan->type);
    size_t n_outputs = KERNEL_OUTPUTS * (1 + random_below(random, n_rows > 16 ? 2 : 4)), n_finite = 0;
    size_t size = n_outputs * format_row_size(format, plan->n_inputs), n_results = n_rows * n_outputs;
    Guarded weights = guarded_new(size), inputs = guarded_new(n_rows * plan->n_inputs * sizeof(float));
    Guarded ours = guarded_new(n_results * sizeof(float)), theirs = guarded_new(n_results * sizeof(float));
    Product product = {weights.bytes, plan->n_inputs, n_outputs, n_rows, inputs.bytes, theirs.bytes};

    for (size_t at = 0; at < size; at += format.size)
        fill_block(random, format, rarity && !random_below(random, rarity), (uint8_t *)weights.bytes + at);
    for (size_t at = 0; at < n_rows * plan->n_inputs; at += format_input_block(format))
        fill_input_block(random, rarity && !random_below(random, rarity), format_input_block(format),
                         (float *)inputs.bytes + at);
    if (is_spoilt)
        spoil_a_few(random, n_rows * plan->n_inputs, inputs.bytes);
    assert_true(reference->multiply(reference->userdata, &product));
    product.outputs = ours.bytes;

    bool is_taken = multiply(plan, &product);
    assert_int_equal(is_taken, !is_spoilt || kernel_takes_any_row(plan->type));
    for (size_t i = 0; is_taken && i < n_results; i++) {
        float got = ((float *)ours.bytes)[i], expected = ((float *)theirs.bytes)[i];

        if (isnan(expected) ? !isnan(got) : got != expected || signbit(got) != signbit(expected))
            print_error("%s, %s, %zu inputs, %u rows, rarity %u: result %zu is %a, not %a\n", format.name,
                        kernel_isa_name(plan->isa), plan->n_inputs, n_rows, rarity, i, got, expected);
        if (isnan(expected))
            assert_true(isnan(got));
        else
            assert_memory_equal(&got, &expected, sizeof(got));
        n_finite += isfinite(expected) && expected != 0;
    }
    guarded_free(weights);
    guarded_free(inputs);
    guarded_free(ours);
    guarded_free(theirs);
    return n_finite;
}

static void check_type(uint64_t *random, Isa isa, LiveGgml *live) {
    static const uint32_t rows[] = {1,  2,  3,  4,  5,   6,   7,   8,   9,   10,
                                    11, 15, 16, 17, 127, 128, 129, 131, 256, 257};
    static const uint32_t rarities[] = {0, 1, 8};
    Reference reference = live_ggml_reference(live);

    for (size_t n_units = 1; n_units <= 5; n_units += 2) {
        size_t n_inputs = n_units * (format_of(live->type).group ? SUPER_BLOCK : 2 * BLOCK);
        KernelPlan plan = kernel_trial(isa, live->type, n_inputs, KERNEL_OUTPUTS, ALL_CHAINS, &reference);

        if (!plan.many)
            print_error("%s, %s, %zu inputs: the chains are %d and %d\n", format_of(live->type).name,
                        kernel_isa_name(isa), n_inputs, plan.few, plan.many);
        assert_int_equal(kernel_most_rows(&plan), UINT32_MAX);
        for (size_t i = 0; i < N_ELEMENTS(rows); i++) {
            uint32_t rarity = rarities[(i + n_units / 2) % N_ELEMENTS(rarities)];

            assert_true(check_case(random, &plan, &reference, rows[i], rarity, false) > 0 || rarity);
            check_case(random, &plan, &reference, rows[i], 0, true);
        }
        kernel_plan_deinit(&plan);
    }
}

/* For floats the backend's own width chooses the instruction set. */
static void every_kernel_gives_ggmls_bits(void **state) {
    LiveGgml live = open_backend();
    uint64_t random = 1;

    for (Isa ours = ISA_AVX2; ours <= kernel_isa(); ours++)
        for (size_t i = 0; i < N_ELEMENTS(types); i++) {
            live.type = types[i];
            if (live_ggml_has_type(types[i]) && (ours == kernel_isa() || !format_of(types[i]).is_float))
                check_type(&random, ours, &live);
        }
    ggml_backend_free(live.backend);
}

static bool multiply_by_plan(void *truth, const Product *product) {
    KernelPlan plan = *(KernelPlan *)truth;

    plan.n_inputs = product->n_inputs;
    multiply(&plan, product);
    return true;
}

static KernelPlan try_chains(const KernelPlan *truth, unsigned chains) {
    KernelPlan plan = kernel_trial(truth->isa, truth->type, truth->n_inputs, KERNEL_OUTPUTS, chains,
                                   &(Reference){multiply_by_plan, (void *)truth});

    kernel_plan_deinit(&plan);
    return plan;
}

/* Each chain plays the reference in turn, for few rows and then for many. */
static void check_each_wrong_chain(KernelPlan truth) {
    Chain first = format_of(truth.type).is_float ? CHAIN_AVX2 : CHAIN_LANES;

    for (Chain right = first; right < N_CHAINS; right++) {
        if (!kernel_has_chain(&truth, right))
            continue;
        truth.few = truth.many = right;
        assert_int_equal(try_chains(&truth, ALL_CHAINS).many, right);
        assert_int_equal(try_chains(&truth, ~(1U << right)).few, CHAIN_NONE);
        if (right == first)
            continue;
        truth.few = first;
        truth.few_rows = 7;

        KernelPlan plan = try_chains(&truth, ~(1U << right));
        assert_int_equal(kernel_most_rows(&plan), 7);
        assert_int_equal(try_chains(&truth, ALL_CHAINS).many, right);
    }
}

static void for_each_type(void (*check)(KernelPlan), size_t n_inputs) {
    LiveGgml live = open_backend();
    Reference reference = live_ggml_reference(&live);

    for (size_t i = 0; i < N_ELEMENTS(types); i++) {
        KernelPlan plan = {kernel_isa(), types[i], n_inputs, .few = CHAIN_AVX2, .many = CHAIN_AVX2};

        live.type = types[i];
        if (live_ggml_has_type(types[i]))
            plan = kernel_trial(kernel_isa(), live.type, n_inputs, KERNEL_OUTPUTS, ALL_CHAINS, &reference);
        assert_true(plan.many);
        check(plan);
        kernel_plan_deinit(&plan);
    }
    ggml_backend_free(live.backend);
}

/* With a single super-block there is no sum to fuse with, so some chains are then the same. */
static void no_wrong_chain_passes_the_trial(void **state) {
    for_each_type(check_each_wrong_chain, 2 * SUPER_BLOCK);
    for_each_type(check_each_wrong_chain, 8 * SUPER_BLOCK);
}

static void check_rounding(KernelPlan truth) {
    for (int once = 0; once <= (format_of(truth.type).group || truth.type == F16); once++) {
        truth.rounds_less = once;

        KernelPlan plan = try_chains(&truth, ALL_CHAINS);
        assert_true(plan.many);
        assert_int_equal(plan.rounds_less, once);
    }
}

static void the_trial_learns_how_inputs_are_rounded(void **state) {
    for_each_type(check_rounding, SUPER_BLOCK);
}

static void check_each_threshold(KernelPlan truth) {
    static const uint32_t thresholds[] = {1, 3, 8, 15, 31, 127};

    for (size_t i = 0; i < N_ELEMENTS(thresholds) && truth.few != truth.many; i++) {
        truth.few_rows = thresholds[i];

        KernelPlan plan = try_chains(&truth, ALL_CHAINS);
        assert_int_equal(plan.few_rows, MIN(thresholds[i], 9));
        assert_int_equal(plan.many, thresholds[i] < 9 ? truth.many : CHAIN_NONE);
    }
}

static void a_change_of_chain_is_found_or_left_to_ggml(void **state) {
    for_each_type(check_each_threshold, 2 * SUPER_BLOCK);
}

static bool must_not_be_asked(void *userdata, const Product *product) {
    fail();
    return false;
}

static void other_types_and_shapes_are_left_to_ggml(void **state) {
    const KernelPlan cases[] = {
        {ISA_NONE, Q4_K, 256}, {ISA_AVX2, GGML_TYPE_TQ2_0, 256}, {ISA_AVX2, 1000, 256}, {ISA_AVX2, Q8_0, 96}};
    Reference reference = {must_not_be_asked};

    for (const KernelPlan *each = cases; each < cases + N_ELEMENTS(cases); each++)
        assert_false(kernel_trial(each->isa, each->type, each->n_inputs, 32, ALL_CHAINS, &reference).few);
    assert_false(kernel_trial(ISA_AVX2, Q4_K, 256, 48, ALL_CHAINS, &reference).few);
}

RUN_TESTS(TEST(every_kernel_gives_ggmls_bits), TEST(no_wrong_chain_passes_the_trial),
          TEST(the_trial_learns_how_inputs_are_rounded), TEST(a_change_of_chain_is_found_or_left_to_ggml),
          TEST(other_types_and_shapes_are_left_to_ggml))
