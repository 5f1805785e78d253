#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

/* The length of the printable UTF-8 character at `s`, or 0. mbrtowc() would depend on the host's locale. */
static size_t printable_length(const unsigned char *s) {
    static const unsigned smallest[] = {0, 0, 0xa0, 0x800, 0x10000};

    if (s[0] < 0x80)
        return s[0] >= 0x20 && s[0] != 0x7f;
    if (s[0] < 0xc0 || s[0] > 0xf4)
        return 0;

    size_t length = s[0] >= 0xf0 ? 4 : s[0] >= 0xe0 ? 3 : 2;
    unsigned code = s[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((s[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (s[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= smallest[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

void text_copy_plain(char *to, size_t size, const char *from) {
    size_t at = 0;

    while (from[at]) {
        size_t length = printable_length((const unsigned char *)from + at);
        size_t step = length ? length : 1;

        if (at + step >= size)
            break;
        memcpy(to + at, length ? from + at : "?", step);
        at += step;
    }
    to[at] = '\0';
}

PlainLine text_format_plain(const char *format, va_list arguments) {
    PlainLine raw, plain;

    vsnprintf(raw.text, sizeof(raw.text), format, arguments);
    text_copy_plain(plain.text, sizeof(plain.text), raw.text);
    return plain;
}

void text_print_line(const char *prefix, const char *format, va_list arguments) {
    fprintf(stderr, "%s%s\n", prefix, text_format_plain(format, arguments).text);
}

QuotedText text_quote(const char *text) {
    static const char harmless[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+,-./:@_";
    static const char quote[] = "'\\''";
    bool is_bare = *text && !text[strspn(text, harmless)];
    QuotedText quoted = {""};
    char *end = stpcpy(quoted.text, is_bare ? "" : "'");

    for (; *text && end + sizeof(quote) + 1 < quoted.text + sizeof(quoted.text); text++)
        end = *text == '\'' ? stpcpy(end, quote) : mempcpy(end, text, 1);
    stpcpy(end, is_bare ? "" : "'");
    return quoted;
}

bool text_is_shown_as(const char *text, const char *shown) {
    char plain[PATH_MAX];

    text_copy_plain(plain, sizeof(plain), text);
    return strcmp(text, shown) == 0 || strcmp(plain, shown) == 0;
}

char *text_next_line(char **rest) {
    char *line = *rest + strspn(*rest, " \t"), *end = line + strcspn(line, "\r\n");

    if (!**rest)
        return NULL;
    *rest = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
    while (end > line && (end[-1] == ' ' || end[-1] == '\t'))
        end--;
    *end = '\0';
    return line;
}

bool text_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);

    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

const char *path_last_component(const char *path) {
    const char *slash = strrchr(path, '/');

    return slash ? slash + 1 : path;
}
