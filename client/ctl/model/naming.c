#include "client/ctl/model/naming.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "client/ctl/remote/lookup.h"
#include "client/ctl/remote/remote.h"
#include "client/formats/model_stores.h"

bool naming_is_name(const char *model) {
    bool looks_like_path = strchr(model, '/') && (strchr("/.", model[0]) || !strchr(model, ':'));

    return !looks_like_path && access(model, F_OK) < 0;
}

/* Returns 1 if the daemon knows the model's file, and 0 if it does not. */
static int ask_daemon(const char *name, char ret[PATH_MAX]) {
    Wire__ToClient *answer = NULL;
    const char *path = "";
    uint64_t id = 0;
    Remote remote;
    int r = remote_open(&remote);

    if (r == 0)
        r = remote_stats(&remote, &answer);
    if (r == 0)
        r = stats_find_named(answer->stats, name, &id);
    if (r == 0)
        path = stats_find_model(answer->stats, id)->path;

    bool is_found = path[0] == '/' && access(path, F_OK) == 0;
    /* A GGUF model is opened from its first file, and a checkpoint from its folder. */
    size_t length =
        text_ends_with(path, ".safetensors") ? (size_t)(path_last_component(path) - path) : strlen(path);
    snprintf(ret, PATH_MAX, "%.*s", (int)length, path);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return r == -ENOTUNIQ ? r : is_found;
}

int naming_find_file(const char *model, char ret[PATH_MAX]) {
    if (!naming_is_name(model))
        return snprintf(ret, PATH_MAX, "%s", model) < PATH_MAX
                   ? 0
                   : fail(ENAMETOOLONG, "the model's path is too long");

    int r = ask_daemon(model, ret);
    return r == 0 ? stores_find(model, ret) : MIN(r, 0);
}
