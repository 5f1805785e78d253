#include "client/ctl/launch/scope.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/text.h"

#define SYSTEMD_RUN "/usr/bin/systemd-run"

/* systemd gives every unit a limit on its tasks, so that one says nothing of the user's wishes. */
static bool has_limit(const char *cgroup) {
    static const char *const files[] = {"memory.max",  "memory.high", "memory.swap.max", "cpu.max",
                                        "cpuset.cpus", "cpuset.mems", "io.max"};
    bool is_limited = false;

    for (size_t i = 0; i < N_ELEMENTS(files) && !is_limited; i++) {
        char path[PATH_MAX], *text = NULL;
        size_t size;

        snprintf(path, sizeof(path), "/sys/fs/cgroup%s/%s", cgroup, files[i]);
        is_limited = file_read_whole(path, MIB, &text, &size) == 0 && text[strspn(text, "\n")] &&
                     !text_starts_with(text, "max");
        free(text);
    }
    return is_limited;
}

/* The new scope goes into this process's slice, so it leaves only the cgroups below that. A login session
 * lies beside the user's systemd, in the slice that holds both. */
static bool find_slice(char *cgroup, Scope *scope) {
    char manager[32], own[32];

    snprintf(own, sizeof(own), "/user-%u.slice/", (unsigned)geteuid());
    snprintf(manager, sizeof(manager), "/user@%u.service/", (unsigned)geteuid());
    if (!strstr(cgroup, own))
        return false;
    for (; !text_ends_with(cgroup, ".slice"); *strrchr(cgroup, '/') = '\0')
        if (has_limit(cgroup))
            return false;
    snprintf(scope->slice, sizeof(scope->slice), "--slice=%s",
             strstr(cgroup, manager) ? path_last_component(cgroup) : "app.slice");
    return true;
}

size_t scope_prefix(Scope *scope, char *words[SCOPE_WORDS]) {
    char *prefix[SCOPE_WORDS] = {SYSTEMD_RUN,
                                 "--user",
                                 "--scope",
                                 "--quiet",
                                 "--collect",
                                 scope->slice,
                                 "--description=Automatic expertd",
                                 "--property=MemorySwapMax=0"};
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    char path[PATH_MAX], *cgroups = NULL, *rest;
    size_t size;

    snprintf(path, sizeof(path), "%s/systemd/private", runtime ? runtime : "");
    if (!runtime || access(path, W_OK) < 0 || access(SYSTEMD_RUN, X_OK) < 0 ||
        file_read_whole("/proc/self/cgroup", MIB, &cgroups, &size) < 0)
        return 0;

    /* systemd learns of such kills only under cgroup v2, whose line is then the only one. */
    rest = cgroups;
    bool has_scope =
        text_starts_with(cgroups, "0::/") && find_slice(text_next_line(&rest) + strlen("0::"), scope);
    free(cgroups);
    if (has_scope)
        memcpy(words, prefix, sizeof(prefix));
    return has_scope ? SCOPE_WORDS : 0;
}
