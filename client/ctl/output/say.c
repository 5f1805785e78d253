#include "client/ctl/output/say.h"

#include <stdarg.h>

#include "base/text.h"

void say(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    text_print_line("expertctl: ", format, arguments);
    va_end(arguments);
}
