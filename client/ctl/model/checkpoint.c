#include "client/ctl/model/checkpoint.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "client/ctl/remote/remote.h"
#include "client/formats/model_stores.h"

static int open_safetensors(Checkpoint *model, const char *path) {
    int r = checkpoint_read(path, &model->safetensors);

    if (r < 0)
        return r;
    text_copy_plain(model->name, sizeof(model->name), model->safetensors->name);
    model->catalog = model->safetensors->catalog;
    return 0;
}

bool checkpoint_is_safetensors(const char *path) {
    struct stat status;

    return text_ends_with(path, ".safetensors") || text_ends_with(path, ".json") ||
           (stat(path, &status) == 0 && S_ISDIR(status.st_mode));
}

int checkpoint_open(Checkpoint *model, const char *path) {
    *model = (Checkpoint){0};
    if (checkpoint_is_safetensors(path))
        return open_safetensors(model, path);

    int r = gguf_model_open(&model->gguf, path);
    if (r < 0)
        return r;
    text_copy_plain(model->name, sizeof(model->name), model->gguf.name);
    return gguf_model_catalog(&model->gguf, &model->catalog);
}

void checkpoint_close(Checkpoint *model) {
    if (!model->safetensors)
        expertd_catalog_unref(model->catalog);
    expertd_mx_checkpoint_close(model->safetensors);
    gguf_model_close(&model->gguf);
}

int checkpoint_try_in_daemon(const Checkpoint *model) {
    expertd_client *client = NULL;
    expertd_model *opened = NULL;
    int r = expertd_connect(NULL, EXPERTD_PASSIVE, &client);

    if (r == 0)
        r = expertd_open(client, model->catalog, &opened);
    expertd_disconnect(client);
    return r;
}

const char *checkpoint_file(const Checkpoint *model, size_t index) {
    if (model->safetensors)
        return index < model->safetensors->shards.n_files ? model->safetensors->shards.files[index].path
                                                          : NULL;
    return index < model->gguf.n_shards ? model->gguf.shards[index].path : NULL;
}

uint64_t checkpoint_expert_bytes(const Checkpoint *model, uint32_t group, uint32_t expert) {
    uint64_t bytes = 0;

    for (uint32_t part = 0; part < expertd_catalog_n_parts(model->catalog, group); part++)
        bytes += expertd_catalog_extents(model->catalog, group, part)[expert].length;
    return bytes;
}

bool checkpoint_is_name(const char *model) {
    bool looks_like_path = strchr(model, '/') && (strchr("/.", model[0]) || !strchr(model, ':'));

    return !looks_like_path && access(model, F_OK) < 0;
}

/* Returns 1 if the daemon knows the model's file, and 0 if it does not. */
static int ask_daemon(const char *name, char ret[PATH_MAX]) {
    Wire__ToClient *answer = NULL;
    const char *path = "";
    uint64_t id = 0;
    Remote remote;
    int r = remote_open_with_stats(&remote, &answer);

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

int checkpoint_find(const char *model, char ret[PATH_MAX]) {
    if (!checkpoint_is_name(model))
        return snprintf(ret, PATH_MAX, "%s", model) < PATH_MAX
                   ? 0
                   : fail(ENAMETOOLONG, "the model's path is too long");

    int r = ask_daemon(model, ret);
    return r == 0 ? stores_find(model, ret) : MIN(r, 0);
}
