/* A failure travels up as a negative errno. Its cause, in words, waits in a per-thread buffer for whoever
 * reports it, so that each failure is printed once and in one line. */
#pragma once

#include "base/macros.h"

/* The arguments may include error_text(), to add context. */
void error_describe(const char *format, ...) PRINTF_LIKE(1, 2);
const char *error_text(void);

/* Records the cause and evaluates to -code. */
#define fail(code, ...) (error_describe(__VA_ARGS__), -(code))

/* The same for a failed system call: appends ": " and errno's text. */
int error_describe_errno(const char *format, ...) PRINTF_LIKE(1, 2);
static inline int error_negative(int code) {
    return code > 0 ? -code : -1;
}
#define fail_errno(...) error_negative(error_describe_errno(__VA_ARGS__))

#define fail_no_memory() fail(ENOMEM, "out of memory")
#define fail_null_argument() fail(EINVAL, "%s: an argument is NULL", __func__)
