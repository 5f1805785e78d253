#include "daemon/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

/* The variable is inherited by programs whose standard error has since been redirected. */
static bool stderr_is_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char ours[48];

    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    snprintf(ours, sizeof(ours), "%" PRIu64 ":%" PRIu64, (uint64_t)status.st_dev, (uint64_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

void log_line(int priority, const char *format, ...) {
    char text[1024], plain[sizeof(text)];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    text_copy_plain(plain, sizeof(plain), text);
    if (stderr_is_journal())
        fprintf(stderr, "<%d>%s\n", priority, plain);
    else
        fprintf(stderr, "expertd: %s\n", plain);
}
