#include "client/ctl/model/checkpoint.h"

#include <sys/stat.h>

#include "base/text.h"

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
