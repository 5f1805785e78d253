#include "daemon/settings.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/size.h"

static int set_path(char **setting, const char *value) {
    if (!*value)
        return fail(EINVAL, "the path is empty");
    free(*setting);
    *setting = strdup(value);
    return *setting ? 0 : fail_no_memory();
}

static int set_seconds(uint64_t *setting, const char *value) {
    char *end;
    uint64_t seconds = strtoull(value, &end, 10);

    if (!isdigit((unsigned char)*value) || *end || seconds > UINT32_MAX)
        return fail(EINVAL, "'%s' is not a whole number of seconds", value);
    *setting = seconds;
    return 0;
}

int settings_set(Settings *settings, const char *key, const char *value) {
    if (strcasecmp(key, "Arena") == 0)
        return size_parse_arena(value, &settings->arena_bytes);
    if (strcasecmp(key, "Socket") == 0)
        return set_path(&settings->socket, value);
    if (strcasecmp(key, "StateDir") == 0)
        return set_path(&settings->state_directory, value);
    if (strcasecmp(key, "ExitIdle") == 0)
        return set_seconds(&settings->idle_seconds, value);
    return fail(EINVAL, "unknown key '%s'; the keys are Arena, Socket, StateDir and ExitIdle", key);
}

typedef struct {
    Settings *settings;
    FILE *file;
    int line, failed_line;
} Parsing;

/* inih would take an indented line for the continuation of the last value, and split a long one in two. */
static char *next_line(char *line, int size, void *userdata) {
    Parsing *parsing = userdata;

    if (parsing->failed_line || !fgets(line, size, parsing->file))
        return NULL;
    parsing->line++;
    if (!strchr(line, '\n') && !feof(parsing->file)) {
        error_describe("the line is too long, or the file is not UTF-8 text");
        parsing->failed_line = parsing->line;
        return NULL;
    }

    size_t indent = strspn(line, " \t");
    return memmove(line, line + indent, strlen(line + indent) + 1);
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
    else if (*section && strcasecmp(section, "expertd") != 0)
        r = fail(EINVAL, "unknown section [%s]; the only one is [expertd]", section);
    else
        r = settings_set(parsing->settings, key, bare_value(copy));
    free(copy);
    if (r < 0)
        parsing->failed_line = parsing->line;
    return r == 0;
}

int settings_read_file(Settings *settings, const char *path) {
    Parsing parsing = {.settings = settings, .file = fopen(path, "re")};

    if (!parsing.file)
        return fail_errno("cannot read %s", path);

    int bad_line = ini_parse_stream(next_line, &parsing, on_setting, &parsing), r = 0;
    if (ferror(parsing.file))
        r = fail_errno("cannot read %s", path);
    else if (bad_line && bad_line != parsing.failed_line)
        r = fail(EINVAL, "%s:%d: expected Key=value", path, bad_line);
    else if (parsing.failed_line)
        r = fail(EINVAL, "%s:%d: %s", path, parsing.failed_line, error_text());
    fclose(parsing.file);
    return r;
}

int settings_complete(Settings *settings) {
    const char *state = settings->state_directory;
    struct stat status;

    if (!settings->arena_bytes)
        settings->arena_bytes = align_down(memory_read("").available / 2, HUGE_PAGE);
    if (!settings->arena_bytes)
        return fail(ENOMEM, "cannot tell how much memory is available; give --arena");
    if (state && ((mkdir(state, 0700) < 0 && errno != EEXIST) || stat(state, &status) < 0))
        return fail_errno("cannot create the state directory %s", state);
    if (state && !S_ISDIR(status.st_mode))
        return fail(ENOTDIR, "the state directory %s is not a directory", state);
    return 0;
}

void settings_deinit(Settings *settings) {
    free(settings->socket);
    free(settings->state_directory);
}
