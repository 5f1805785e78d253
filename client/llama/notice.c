#include "client/llama/notice.h"

#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>

#include "base/text.h"

static Tally own, *tally;
static pid_t owner;

void notice(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    text_print_line("expertd: ", format, arguments);
    va_end(arguments);
}

static void choose_tally(void) {
    tally = tally_inherit();
    if (!tally) {
        tally = &own;
        owner = getpid();
    }
}

Tally *notice_tally(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, choose_tally);
    return tally;
}

__attribute__((destructor)) static void print_own_tally(void) {
    if (tally == &own && owner == getpid() && tally_paged_ops(&own))
        notice("%s", tally_summary(&own).text);
}
