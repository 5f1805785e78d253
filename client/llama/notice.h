/* What the preload library tells the user, and `expertctl run` if that started the process. */
#pragma once

#include <stdatomic.h>

#include "base/macros.h"
#include "client/lib/include/expertd.h"
#include "proto/run_stats.h"

void notice(const char *format, ...) PRINTF_LIKE(1, 2);

#define NOTICE_ONCE(...)                                                                                     \
    do {                                                                                                     \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                          \
        if (!atomic_flag_test_and_set(&said))                                                                \
            notice(__VA_ARGS__);                                                                             \
    } while (0)

/* Returns the counters of `expertctl run`, or else this process's own, which are printed when it exits. */
RunStats *notice_run_stats(void);
