#include "base/options.h"

#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define MAX_OPTIONS 16
#define FIRST_CODE 256

static int parse(int argc, char **argv, const char *mode, Option *options, size_t n_options) {
    struct option table[MAX_OPTIONS + 1] = {0};
    int code, help = '?', output = '?';

    assert(n_options <= MAX_OPTIONS);
    for (size_t i = 0; i < n_options; i++) {
        table[i] = (struct option){options[i].name, options[i].takes_value, NULL, FIRST_CODE + (int)i};
        if (strcmp(options[i].name, "help") == 0)
            help = table[i].val;
        if (strcmp(options[i].name, "output") == 0)
            output = table[i].val;
    }
    optind = 0;
    while ((code = getopt_long(argc, argv, mode, table, NULL)) != -1) {
        if (code == 'h' || code == 'o') {
            optopt = code;
            code = code == 'h' ? help : output;
        }
        if (code == ':')
            return fail(EINVAL, "%s needs a value", argv[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_CODE)
            return fail(EINVAL, "unknown option '-%c'; see --help", optopt);
        if (code == '?')
            return fail(EINVAL, "unknown option '%s'; see --help", argv[optind - 1]);
        options[code - FIRST_CODE].value = optarg ? optarg : "";
    }
    return optind;
}

int options_parse_leading(int argc, char **argv, Option *options, size_t n_options) {
    return parse(argc, argv, "+:ho:", options, n_options);
}

int options_parse_all(int argc, char **argv, Option *options, size_t n_options, int n_operands) {
    int first = parse(argc, argv, ":ho:", options, n_options);

    if (first < 0 || n_operands == ANY_OPERANDS)
        return first;
    if (argc - first > n_operands)
        return fail(EINVAL, "unexpected argument '%s'; see --help", argv[first + n_operands]);
    for (size_t i = 0; i < n_options; i++)
        if (options[i].value && strcmp(options[i].name, "help") == 0)
            return first;
    return argc - first < n_operands ? fail(EINVAL, "an argument is missing; see --help") : first;
}

int option_count(const Option *option, uint64_t least, uint64_t most, uint64_t *ret) {
    const char *text = option->value;

    if (!text)
        return 0;

    uint64_t count = strtoull(text, NULL, 10);
    if (!*text || text[strspn(text, "0123456789")] || count < least || count > most)
        return fail(EINVAL, "--%s: '%s' is not a whole number from %" PRIu64 " to %" PRIu64, option->name,
                    text, least, most);
    *ret = count;
    return 0;
}
