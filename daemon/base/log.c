#include "daemon/base/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>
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

static void log_with(int priority, const char *field, const char *value, const char *format,
                     va_list arguments) {
    PlainLine line = text_format_plain(format, arguments);

    if (!stderr_is_journal() ||
        sd_journal_send("MESSAGE=%s", line.text, "PRIORITY=%d", priority, "%s=%s", field, value, NULL) < 0)
        fprintf(stderr, "expertd: %s\n", line.text);
}

void log_line(int priority, const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    log_with(priority, "EXPERTD_VERSION", EXPERTD_VERSION, format, arguments);
    va_end(arguments);
}

void log_model(int priority, const char *name, const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    log_with(priority, "EXPERTD_MODEL", name, format, arguments);
    va_end(arguments);
}

void log_client(int priority, int pid, const char *format, ...) {
    va_list arguments;
    char number[16];

    snprintf(number, sizeof(number), "%d", pid);
    va_start(arguments, format);
    log_with(priority, "EXPERTD_CLIENT_PID", number, format, arguments);
    va_end(arguments);
}
