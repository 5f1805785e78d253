/* The checks and conversions of a call's arguments that an MLP and a layer share. */
#pragma once

#include "client/mx/path.h"

/* These limits are far above real sizes, and low enough that no product of them overflows. */
#define LARGEST_DIMENSION ((size_t)1 << 20)
#define MOST_TOKENS ((size_t)1 << 24)

static inline bool is_dimension(size_t size, size_t unit) {
    return size && size % unit == 0 && size <= LARGEST_DIMENSION;
}

int call_check(const expertd_mx_call *call, size_t hidden, size_t workspace_needed);
Input call_input(const expertd_mx_call *call, size_t hidden);
Output call_output(const expertd_mx_call *call, size_t hidden);
