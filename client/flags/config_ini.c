#include "client/flags/config_ini.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/text.h"
#include "client/flags/command.h"

/* Keys before the first section belong to [default], which beats [*]. Other sections name single models. */
typedef enum { SECTION_OTHER, SECTION_ALL, SECTION_DEFAULT } Section;

/* The preload library links no parser, and it needs only a key or two. */
static void read_value(const char *path, const char *keys, Configured *ret) {
    Section section = SECTION_DEFAULT, best = SECTION_ALL;
    char *text, name[32], value[sizeof(ret->value)];
    size_t size;

    if (file_read_whole(path, MIB, &text, &size) < 0)
        return;
    for (char *rest = text, *line; (line = text_next_line(&rest));) {
        if (sscanf(line, "[ %31[^] \t]", name) == 1) {
            section = strcmp(name, "*") == 0         ? SECTION_ALL
                      : strcmp(name, "default") == 0 ? SECTION_DEFAULT
                                                     : SECTION_OTHER;
        } else if (section >= best && sscanf(line, "%31[^= \t] = %31[^;# \t]", name, value) == 2 &&
                   flag_is_one_of(name, keys)) {
            best = section;
            memcpy(ret->value, value, sizeof(value));
            snprintf(ret->file, sizeof(ret->file), "%s", path);
        }
    }
    free(text);
}

bool config_ini_find(const char *keys, Configured *ret) {
    const char *base = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    char path[PATH_MAX];

    *ret->value = '\0';
    read_value("/etc/llama.cpp/config.ini", keys, ret);
    if ((base && *base) || home) {
        snprintf(path, sizeof(path),
                 base && *base ? "%s/llama.cpp/config.ini" : "%s/.config/llama.cpp/config.ini",
                 base && *base ? base : home);
        read_value(path, keys, ret);
    }
    return *ret->value;
}
