/* The steps from a router's products to its choice. A router lists its last step first. */
#include <math.h>

#include "client/llama/prefetch/router.h"
#include "tests/support/unit.h"

static void assert_choice(const Router *router, float *products, const uint32_t *expected, uint32_t n) {
    uint32_t chosen[8];

    assert_int_equal(router_choose(router, products, 3, chosen), n);
    assert_memory_equal(chosen, expected, n * sizeof(*chosen));
}

static void the_best_come_first_and_what_is_not_a_number_never(void **state) {
    Router router = {.n_experts = 4};

    assert_choice(&router, (float[]){1, 4, -2, 3}, (uint32_t[]){1, 3, 0}, 3);
    assert_choice(&router, (float[]){NAN, 1, -INFINITY, 2}, (uint32_t[]){3, 1}, 2);
}

static void a_bias_is_added_after_the_sigmoid(void **state) {
    RouterStep bias = {STEP_BIAS, {.data = (float[]){0, 0.1F, 0, 0.6F}}};
    Router after = {.n_experts = 4, .steps = {bias, {STEP_SIGMOID}}, .n_steps = 2};
    Router before = {.n_experts = 4, .steps = {{STEP_SIGMOID}, bias}, .n_steps = 2};

    assert_choice(&after, (float[]){9, 4, 2, 0}, (uint32_t[]){3, 1, 0}, 3);
    assert_choice(&before, (float[]){9, 4, 2, 0}, (uint32_t[]){0, 1, 2}, 3);
}

static void a_bias_is_added_after_the_softmax(void **state) {
    Router router = {.n_experts = 4,
                     .steps = {{STEP_BIAS, {.data = (float[]){0, 0, 0.5F, 0.01F}}}, {STEP_SOFTMAX}},
                     .n_steps = 2};

    assert_choice(&router, (float[]){100, 90, 80, 70}, (uint32_t[]){0, 2, 3}, 3);
}

static void a_group_counts_by_its_two_best_experts(void **state) {
    Router router = {
        .n_experts = 8, .steps = {{STEP_BEST_GROUPS, .n_groups = 4, .n_groups_used = 2}}, .n_steps = 1};

    assert_choice(&router, (float[]){9, 0, 5, 6, 1, 1, 3, 7}, (uint32_t[]){7, 3, 2}, 3);
}

RUN_TESTS(TEST(the_best_come_first_and_what_is_not_a_number_never), TEST(a_bias_is_added_after_the_sigmoid),
          TEST(a_bias_is_added_after_the_softmax), TEST(a_group_counts_by_its_two_best_experts))
