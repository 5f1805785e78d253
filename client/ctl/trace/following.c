#include "client/ctl/trace/following.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "client/ctl/remote/lookup.h"

static pid_t parent_of(pid_t pid) {
    char path[32], line[512];

    snprintf(path, sizeof(path), "/proc/%d/stat", (int)pid);

    FILE *file = fopen(path, "re");
    if (!file)
        return 0;

    /* The line starts with "pid (name) S ppid". */
    const char *after_name = fgets(line, sizeof(line), file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return after_name && strlen(after_name) > strlen(") S ")
               ? (pid_t)strtol(after_name + strlen(") S "), NULL, 10)
               : 0;
}

static bool descends_from(pid_t pid, pid_t ancestor) {
    while (pid > 1 && pid != ancestor)
        pid = parent_of(pid);
    return pid == ancestor;
}

/* It asks on a new connection, because the subscribed one may have routing queued in front of the answer. */
static int ask_for_model(uint64_t id, Wire__ToClient **ret) {
    Remote remote;
    int r = remote_open_first(&remote);

    if (r == 0)
        r = remote_usage(&remote, id, false, ret);
    remote_close(&remote);
    return r;
}

static int judge(Following *following, const Wire__Routed *routed) {
    Wire__ToClient *answer = NULL;

    if (following->ancestor && !descends_from((pid_t)routed->pid, following->ancestor))
        return 0;

    int r = ask_for_model(routed->model, &answer);
    if (r == 0 && following->model) {
        r = strcmp(answer->usage->profile->fingerprint, following->model->fingerprint) == 0;
    } else if (r == 0 && (!following->wanted ||
                          model_is_called(answer->usage->profile->name, routed->model, following->wanted))) {
        following->answer = answer;
        following->model = answer->usage->profile;
        following->ancestor = following->ancestor ? following->ancestor : (pid_t)routed->pid;
        return 1;
    }
    wire__to_client__free_unpacked(answer, NULL);
    /* The model has gone since it routed. */
    return r == -ENOENT ? 0 : r;
}

int following_admits(Following *following, const Wire__Routed *routed) {
    for (size_t i = following->n_verdicts; i-- > 0;)
        if (following->verdicts[i].client == routed->client && following->verdicts[i].model == routed->model)
            return following->verdicts[i].is_followed;
    if (!RESERVE(following->verdicts, following->capacity, following->n_verdicts + 1))
        return fail_no_memory();

    int r = judge(following, routed);
    following->verdicts[following->n_verdicts++] = (Verdict){routed->client, routed->model, r > 0};
    return r;
}

void following_deinit(Following *following) {
    wire__to_client__free_unpacked(following->answer, NULL);
    free(following->verdicts);
}
