#include "base/config.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

typedef struct {
    const char *section;
    ConfigSetter set;
    void *userdata;
    char *rest;
    int line, failed_line;
} Parsing;

/* inih would take an indented line for the continuation of the last value, and split a long one in two. */
static char *next_line(char *to, int size, void *userdata) {
    Parsing *parsing = userdata;
    const char *line = parsing->failed_line ? NULL : text_next_line(&parsing->rest);

    if (!line)
        return NULL;
    parsing->line++;
    if (strlen(line) < (size_t)size - 1)
        return memcpy(to, line, strlen(line) + 1);
    error_describe("the line is too long");
    parsing->failed_line = parsing->line;
    return NULL;
}

/* Takes off quotes, or else a trailing comment. */
static char *bare_value(char *value) {
    char *end = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    const char *rest = end ? end + 1 + strspn(end + 1, " \t") : "";

    if (end && (!*rest || *rest == '#')) {
        *end = '\0';
        return value + 1;
    }
    for (end = value; *end && !(isblank((unsigned char)*end) && end[strspn(end, " \t")] == '#');)
        end++;
    *end = '\0';
    return value;
}

static int on_setting(void *userdata, const char *section, const char *key, const char *value) {
    Parsing *parsing = userdata;
    char *copy = strdup(value ? value : "");
    int r;

    if (!copy)
        r = fail_no_memory();
    else if (*section && strcasecmp(section, parsing->section) != 0)
        r = fail(EINVAL, "unknown section [%s]; the only one is [%s]", section, parsing->section);
    else
        r = parsing->set(parsing->userdata, key, bare_value(copy));
    free(copy);
    if (r < 0)
        parsing->failed_line = parsing->line;
    return r == 0;
}

int config_read(const char *path, const char *section, ConfigSetter set, void *userdata) {
    char *text = NULL;
    size_t size;
    int fd = file_open_regular(path, &size), r = fd < 0 ? fd : fd_read_text(fd, path, MIB, NULL, &text);

    if (fd >= 0)
        close(fd);
    if (r < 0)
        return r;
#if HAVE_INI_MAX_LINE
    ini_max_line = PATH_MAX;
#endif

    Parsing parsing = {section, set, userdata, text};
    int bad_line = ini_parse_stream(next_line, &parsing, on_setting, &parsing);
    free(text);
    if (bad_line && bad_line != parsing.failed_line)
        return fail(EINVAL, "%s:%d: expected Key=value", path, bad_line);
    return parsing.failed_line ? fail(EINVAL, "%s:%d: %s", path, parsing.failed_line, error_text()) : 0;
}

int config_parse_boolean(const char *value, bool *ret) {
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};

    for (size_t i = 0; i < N_ELEMENTS(words); i++)
        if (strcasecmp(value, words[i]) == 0) {
            *ret = i % 2;
            return 0;
        }
    return fail(EINVAL, "'%s' is neither yes nor no", value);
}
