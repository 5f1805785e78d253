#include "client/ctl/verbs/verbs.h"

#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/size.h"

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

int option_arena_limit(const Option *option, uint64_t *ret) {
    return option->value && size_parse_limit(option->value, ret) < 0
               ? fail(EINVAL, "--arena: %s", error_text())
               : 0;
}
