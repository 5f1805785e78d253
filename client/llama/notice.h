/* What the preload library tells the user, and `expertctl run` if that started the process. A process that is
 * not paged says why before it serves. Any thread may call these. */
#pragma once

#include <stdatomic.h>

#include "base/macros.h"
#include "client/lib/include/expertd.h"
#include "proto/run_stats.h"

void notice(const char *format, ...) PRINTF_LIKE(1, 2);
/* For what the user must see. `expertctl run` repeats it if the host has turned its standard error away. */
void notice_trouble(const char *format, ...) PRINTF_LIKE(1, 2);
/* Says why the model can give no more answers, and ends the process, which a supervisor can start again. */
_Noreturn void notice_loss(const char *cause);

/* Notes the flags that were added to this process's own. They are named once, by one of the next two. */
void notice_added_flags(const char *flags);
/* The line that says how a model runs. */
void notice_start(const char *format, ...) PRINTF_LIKE(1, 2);
/* For when that line may never come: the experts are all on a GPU, say, or the model failed to load. */
void notice_flags_if_unsaid(void);

#define NOTICE_ONCE(...) ONCE(notice(__VA_ARGS__))
#define TROUBLE_ONCE(...) ONCE(notice_trouble(__VA_ARGS__))
#define ONCE(call)                                                                                           \
    do {                                                                                                     \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                          \
        if (!atomic_flag_test_and_set(&said))                                                                \
            (call);                                                                                          \
    } while (0)

/* Says that a model is not paged, for the reason in error_text(). Returns false if it must not be loaded. */
bool notice_not_paging(const char *model);
/* Whether this process has said so of a model that was loaded all the same. */
bool notice_has_declined(void);

/* Returns the counters of `expertctl run`, or else this process's own, which are printed when it exits. */
RunStats *notice_run_stats(void);
