#include "client/ctl/verbs.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "base/text.h"

void say(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    text_print_line("expertctl: ", format, arguments);
    va_end(arguments);
}

int conclude(int result) {
    if (result >= 0 && (fflush(stdout) != 0 || ferror(stdout)))
        result = fail_errno("cannot write the output");
    if (result >= 0)
        return EXIT_SUCCESS;
    say("%s", error_text());
    return EXIT_FAILURE;
}

int check_usage(int parsed, const Option *help, const char *usage) {
    if (parsed < 0) {
        say("%s", error_text());
        return EXIT_USAGE;
    }
    if (!help->value)
        return KEEP_GOING;
    fputs(usage, stdout);
    return conclude(0);
}
