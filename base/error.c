#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static _Thread_local char cause[1024];

static void describe(const char *format, va_list arguments) {
    char text[sizeof(cause)];

    vsnprintf(text, sizeof(text), format, arguments);
    text_copy_plain(cause, sizeof(cause), text);
}

void error_describe(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    describe(format, arguments);
    va_end(arguments);
}

int error_describe_errno(const char *format, ...) {
    int code = errno;
    va_list arguments;

    va_start(arguments, format);
    describe(format, arguments);
    va_end(arguments);
    error_describe("%s: %s", cause, strerror(code));
    return code;
}

const char *error_text(void) {
    return cause;
}
