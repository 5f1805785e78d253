#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "base/text.h"

static _Thread_local PlainLine cause;

void error_describe(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    cause = text_format_plain(format, arguments);
    va_end(arguments);
}

int error_describe_errno(const char *format, ...) {
    int code = errno;
    va_list arguments;

    va_start(arguments, format);
    cause = text_format_plain(format, arguments);
    va_end(arguments);
    error_describe("%s: %s", cause.text, strerror(code));
    return code;
}

const char *error_text(void) {
    return cause.text;
}
