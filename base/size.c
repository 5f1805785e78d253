#include "base/size.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/memory.h"

/* strtod() would also take signs, exponents, hexadecimal and the locale's decimal comma. */
static const char *parse_decimal(const char *text, long double *ret) {
    long double digits = 0, divisor = 1;

    if (!isdigit((unsigned char)*text))
        return NULL;
    for (; isdigit((unsigned char)*text); text++)
        digits = digits * 10 + (*text - '0');
    if (text[0] == '.' && isdigit((unsigned char)text[1]))
        for (text++; isdigit((unsigned char)*text); text++) {
            digits = digits * 10 + (*text - '0');
            divisor *= 10;
        }
    *ret = digits / divisor;
    return text;
}

/* 0 if `unit` is not one. */
static uint64_t unit_bytes(const char *unit) {
    static const char prefixes[] = "KMGT";

    if (!*unit || strcasecmp(unit, "B") == 0)
        return 1;

    const char *prefix = strchr(prefixes, toupper((unsigned char)*unit));
    if (!prefix || (unit[1] && strcasecmp(unit + 1, "B") != 0 && strcasecmp(unit + 1, "iB") != 0))
        return 0;
    return KIB << (10 * (prefix - prefixes));
}

int size_parse(const char *text, uint64_t whole, uint64_t *ret) {
    long double value = 0;
    const char *unit = parse_decimal(text, &value);

    if (unit)
        unit += strspn(unit, " ");
    if (unit && strcmp(unit, "%") == 0) {
        if (value > 100)
            return fail(ERANGE, "'%s' is more than 100%%", text);
        value = value * whole / 100;
    } else if (unit && unit_bytes(unit)) {
        value *= unit_bytes(unit);
    } else {
        return fail(EINVAL, "'%s' is not a size such as 512M, 4G, 1.5GiB or 40%%", text);
    }
    if (!(value < (long double)INT64_MAX))
        return fail(ERANGE, "'%s' is too large", text);
    *ret = (uint64_t)value;
    return 0;
}

int size_parse_arena(const char *text, uint64_t *ret) {
    uint64_t bytes = 0, total = memory_read("").total;
    int r = size_parse(text, total, &bytes);

    if (r < 0)
        return r;
    if (bytes < ARENA_SMALLEST)
        return fail(ERANGE, "'%s' is less than the smallest arena, %s", text,
                    size_format(ARENA_SMALLEST).text);
    if (total && bytes > total)
        return fail(ERANGE, "'%s' is more than the %s of memory here", text, size_format(total).text);
    *ret = bytes;
    return 0;
}

int size_parse_limit(const char *text, uint64_t *ret) {
    if (strcasecmp(text, "auto") != 0)
        return size_parse_arena(text, ret);
    *ret = ARENA_AUTO;
    return 0;
}

SizeText size_format(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    SizeText result;

    for (; value >= 1024; unit++)
        value /= 1024;
    snprintf(result.text, sizeof(result.text), "%.*f %s", unit > 0, value, units[unit]);
    return result;
}
