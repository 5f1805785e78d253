#include "client/ctl/verbs/verbs.h"

#include <stdio.h>

#include "base/error.h"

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
