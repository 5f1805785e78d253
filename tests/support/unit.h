#pragma once

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#undef fail

#include <cmocka.h>

#include "tests/support/random.h"

/* An argument names the one test to run. */
#define RUN_TESTS(...)                                                                                       \
    int main(int argc, char **argv) {                                                                        \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                                     \
        cmocka_set_test_filter(argv[1]);                                                                     \
        return cmocka_run_group_tests(tests, NULL, NULL);                                                    \
    }
#define TEST cmocka_unit_test
