#include "client/ctl/installation.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static int find(const char *name, const char *installed, const char *built, char ret[PATH_MAX]) {
    const char *places[] = {installed, built};
    char own[PATH_MAX], path[2 * PATH_MAX];

    if (!realpath("/proc/self/exe", own))
        return fail_errno("cannot tell where expertctl is installed");
    *strrchr(own, '/') = '\0';
    for (size_t i = 0; i < N_ELEMENTS(places); i++) {
        snprintf(path, sizeof(path), "%s/%s/%s", own, places[i], name);
        if (realpath(path, ret))
            return 0;
    }
    return fail(ENOENT, "%s is missing from %s/%s; install expertd again", name, own, installed);
}

int installation_daemon(char ret[PATH_MAX]) {
    return find("expertd", ".", "../daemon", ret);
}

int installation_preload_library(char ret[PATH_MAX]) {
    return find("libexpertd-llama.so", LIBDIR_FROM_BINDIR, ".", ret);
}
