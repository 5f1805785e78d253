#include "client/flags/config_ini.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/text.h"
#include "client/flags/names.h"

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
        } else if (section >= best && sscanf(line, "%31[^= \t] = %4095[^;#]", name, value) == 2 &&
                   flag_is_one_of(name, keys)) {
            char *untrimmed = value;

            best = section;
            snprintf(ret->value, sizeof(ret->value), "%s", text_next_line(&untrimmed));
            snprintf(ret->file, sizeof(ret->file), "%s", path);
        }
    }
    free(text);
}

bool config_ini_path(unsigned index, char ret[PATH_MAX]) {
    const char *base = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");

    if (index == 0)
        snprintf(ret, PATH_MAX, "/etc/llama.cpp/config.ini");
    else if (index == 1 && base && *base)
        snprintf(ret, PATH_MAX, "%s/llama.cpp/config.ini", base);
    else if (index == 1 && home)
        snprintf(ret, PATH_MAX, "%s/.config/llama.cpp/config.ini", home);
    else
        return false;
    return true;
}

bool config_ini_find(const char *keys, Configured *ret) {
    char path[PATH_MAX];

    *ret->value = '\0';
    for (unsigned i = 0; config_ini_path(i, path); i++)
        read_value(path, keys, ret);
    return *ret->value;
}
