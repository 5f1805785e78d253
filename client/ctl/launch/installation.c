#include "client/ctl/launch/installation.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/readers.h"

/* Both folders are relative to this program's. */
static const struct {
    const char *name, *installed, *built;
} files[] = {
    [INSTALLED_EXPERTCTL] = {"expertctl", ".", "."},
    [INSTALLED_DAEMON] = {"expertd", ".", "../daemon"},
    [INSTALLED_PRELOAD] = {"libexpertd-llama.so", LIBDIR_FROM_BINDIR, "."},
    [INSTALLED_WITNESS] = {"signal-witness", LIBDIR_FROM_BINDIR "/expertd", "."},
    [INSTALLED_SAVER] = {"prompt-saver", LIBDIR_FROM_BINDIR "/expertd", "."},
    [INSTALLED_WRAPPER] = {"wrapper", LIBDIR_FROM_BINDIR "/expertd", "."},
    [INSTALLED_DROP_IN] = {"ollama.service.d", "../share/expertd", "."},
};

int installation_find(InstalledFile file, char ret[PATH_MAX]) {
    const char *name = files[file].name, *places[] = {files[file].installed, files[file].built};
    char own[PATH_MAX], path[2 * PATH_MAX];

    if (!realpath("/proc/self/exe", own))
        return fail_errno("cannot tell where expertctl is installed");
    *strrchr(own, '/') = '\0';
    for (size_t i = 0; i < N_ELEMENTS(places); i++) {
        snprintf(path, sizeof(path), "%s/%s/%s", own, places[i], name);
        if (realpath(path, ret))
            return 0;
    }
    return fail(ENOENT, "%s is missing from %s/%s; install expertd again", name, own, places[0]);
}

bool installation_is_public(void) {
    Readers readers = ALL_READERS;
    char path[PATH_MAX];
    struct stat status;

    if (installation_find(INSTALLED_EXPERTCTL, path) < 0 || stat(path, &status) < 0)
        return false;
    readers_narrow(&readers, path, status.st_dev, status.st_ino);
    return readers.everyone;
}

/* setenv() never frees a value that it replaces. */
static const char *others;

void installation_unset_preload(void) {
    if (others)
        setenv("LD_PRELOAD", others, true);
    else
        unsetenv("LD_PRELOAD");
}

int installation_set_preload(void) {
    char library[PATH_MAX], *value = NULL;
    int r = installation_find(INSTALLED_PRELOAD, library);

    if (r < 0)
        return r;
    /* The dynamic loader splits or expands the variable at these characters, and has no quoting. */
    if (strpbrk(library, " :$")) {
        int fd = open(library, O_RDONLY | O_CLOEXEC);

        if (fd < 0)
            return fail_errno("cannot open %s", library);
        snprintf(library, sizeof(library), "/proc/%d/fd/%d", (int)getpid(), fd);
    }
    others = getenv("LD_PRELOAD");
    /* The library goes last, because a sanitizer's runtime must be loaded first. */
    if (asprintf(&value, "%s%s%s", others ? others : "", others ? ":" : "", library) < 0)
        return fail_no_memory();
    r = setenv("LD_PRELOAD", value, true) < 0 ? fail_no_memory() : 0;
    free(value);
    return r;
}
