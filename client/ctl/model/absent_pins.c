#include "client/ctl/model/absent_pins.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/remote/lookup.h"

static bool stat_folder_of(const char *path, struct stat *ret) {
    char folder[PATH_MAX];

    snprintf(folder, sizeof(folder), "%.*s", (int)(path_last_component(path) - path), path);
    return stat(folder, ret) == 0;
}

/* The file may be gone, so two spellings of its path are compared by their folders. */
static bool is_same_path(const char *a, const char *b) {
    struct stat of_a, of_b;

    return strcmp(a, b) == 0 ||
           (strcmp(path_last_component(a), path_last_component(b)) == 0 && stat_folder_of(a, &of_a) &&
            stat_folder_of(b, &of_b) && of_a.st_dev == of_b.st_dev && of_a.st_ino == of_b.st_ino);
}

static const Wire__AbsentPins *find_by_path(const Wire__Stats *stats, const char *model) {
    const Wire__AbsentPins *found = NULL;
    char path[PATH_MAX];

    if (path_make_absolute(model, path) < 0)
        return NULL;
    for (size_t i = 0; i < stats->n_absent_pins; i++) {
        const Wire__AbsentPins *pins = stats->absent_pins[i];

        /* Users may have spelt one path differently, and each must be able to name their own pins. */
        if (strcmp(pins->path, path) == 0)
            return pins;
        if (!found && (is_same_path(pins->path, path) || text_is_shown_as(pins->path, path)))
            found = pins;
    }
    return found;
}

int absent_pins_find(const Wire__Stats *stats, const char *model, const Wire__AbsentPins **ret) {
    const Wire__AbsentPins *found = NULL;

    if ((*ret = find_by_path(stats, model)))
        return 0;
    for (size_t i = 0; i < stats->n_absent_pins; i++) {
        const Wire__AbsentPins *pins = stats->absent_pins[i];

        if (!text_is_shown_as(absent_pins_name(pins), model) && strcmp(pins->fingerprint, model) != 0)
            continue;
        if (found && strcmp(found->path, pins->path) != 0)
            return fail(ENOTUNIQ, "several pinned models are called %s; give a path from `expertctl models`",
                        model);
        found = pins;
    }
    *ret = found;
    return 0;
}

int absent_pins_remove(Remote *remote, const Wire__AbsentPins *pins, Wire__ToClient **ret) {
    Wire__Pin message = WIRE__PIN__INIT;

    message.remove = true;
    message.path = *pins->path ? pins->path : pins->fingerprint;
    return remote_ask(remote, TO_DAEMON(PIN, pin, &message), WIRE__TO_CLIENT__BODY_DONE, ret);
}
