#include "client/llama/notice.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

static RunStats *run_stats;
static pid_t owner;
static atomic_bool has_declined, has_unsaid_flags;
static const char *added_flags = "";

void notice(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    text_print_line("expertd: ", format, arguments);
    va_end(arguments);
}

void notice_trouble(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    PlainLine line = text_format_plain(format, arguments);
    va_end(arguments);
    notice("%s", line.text);
    run_stats_repeat(notice_run_stats(), line.text);
}

void notice_added_flags(const char *flags) {
    added_flags = flags;
    has_unsaid_flags = *flags;
}

void notice_start(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    PlainLine line = text_format_plain(format, arguments);
    va_end(arguments);
    has_unsaid_flags = false;
    notice("%s; it computes as with --no-repack%s%s", line.text, *added_flags ? " " : "", added_flags);
}

void notice_flags_if_unsaid(void) {
    if (has_unsaid_flags && atomic_exchange(&has_unsaid_flags, false))
        notice("added %s", added_flags);
}

/* Exit handlers would run beside threads that are still computing. */
void notice_loss(const char *cause) {
    notice_trouble("ending this process, since %s", cause);
    fflush(stdout);
    _exit(EXIT_FAILURE);
}

bool notice_not_paging(const char *model) {
    char cause[512];

    snprintf(cause, sizeof(cause), "%s", error_text());

    RunStats *stats = notice_run_stats();
    notice_trouble("%s %s: %s", stats->strict ? "refusing to load" : "not paging", model, cause);
    stats->explained = true;
    has_declined = !stats->strict;
    return !stats->strict;
}

bool notice_has_declined(void) {
    return has_declined;
}

static void choose_run_stats(void) {
    run_stats = run_stats_current();
    owner = getpid();
}

RunStats *notice_run_stats(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, choose_run_stats);
    return run_stats;
}

__attribute__((destructor)) static void print_own_run_stats(void) {
    if (owner == getpid())
        notice_flags_if_unsaid();
    if (owner == getpid() && !run_stats->key && run_stats_was_paged(run_stats))
        notice("%s", run_stats_summary(run_stats, false).text);
}
