#include "client/formats/gguf_model.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/files/descriptor.h"
#include "client/formats/model_stores.h"
#include "proto/bounds.h"

#define SHARD_SUFFIX "-00001-of-00002.gguf"

bool gguf_is_experts(const char *name, uint64_t third_dimension, uint64_t fourth_dimension) {
    return third_dimension > 1 && fourth_dimension == 1 && text_ends_with(name, "exps.weight");
}

GgufTensorKind gguf_tensor_kind(const GgufTensor *tensor) {
    if (gguf_tensor_is_experts(tensor))
        return TENSOR_EXPERTS;
    return strcmp(tensor->name, "per_layer_token_embd.weight") == 0 ? TENSOR_LAZY_TABLE : TENSOR_DENSE;
}

size_t gguf_shard_stem(const char *path) {
    size_t length = strlen(path), stem = length - MIN(length, strlen(SHARD_SUFFIX));
    int matched = 0;

    sscanf(path + stem, "-%*5[0-9]-of-%*5[0-9].gguf%n", &matched);
    return (size_t)matched == strlen(SHARD_SUFFIX) ? stem : length;
}

void gguf_model_name(const char *path, char *ret, size_t size) {
    char buffer[PATH_MAX];
    const char *name = stores_ollama_name(path, buffer, sizeof(buffer))
                           ? buffer
                           : path_last_component(stores_linked_path(path, buffer));

    text_copy_plain(ret, MIN(size, gguf_shard_stem(name) + 1), name);
}

static size_t expected_shards(const GgufFile *shard) {
    return MAX(shard->values[GGUF_SPLIT_COUNT], 1);
}

/* llama.cpp holds a descriptor of each shard while it loads, and a catalog holds another. */
int gguf_check_shard_count(const GgufFile *first) {
    size_t n = expected_shards(first);

    if (n > MAX_FILES)
        return fail(E2BIG,
                    "the model has %zu files, and expertd takes at most %d; join them with `llama-gguf-split "
                    "--merge`",
                    n, MAX_FILES);
    return descriptors_make_room(2 * n) < 0
               ? fail(EMFILE, "the model has %zu files, for which %s", n, error_text())
               : 0;
}

/* `r` is the result of reading the shard, which is closed on failure. */
static int take_shard(GgufModel *model, GgufFile shard, int r) {
    const char *path = shard.path;

    if (r == 0 && (shard.values[GGUF_SPLIT_NUMBER] != model->n_shards ||
                   (model->n_shards && expected_shards(&shard) != expected_shards(model->shards))))
        r = fail(EINVAL, "%s is shard %" PRIu64 " of %zu, where shard %zu should be", path,
                 shard.values[GGUF_SPLIT_NUMBER] + 1, expected_shards(&shard), model->n_shards + 1);
    if (r == 0 && !model->n_shards)
        r = gguf_check_shard_count(&shard);
    if (r == 0 && !RESERVE(model->shards, model->shards_capacity, model->n_shards + 1))
        r = fail_no_memory();
    if (r < 0) {
        gguf_close(&shard);
        return r;
    }
    if (!model->n_shards)
        gguf_model_name(path, model->name, sizeof(model->name));
    model->shards[model->n_shards++] = shard;
    return 0;
}

int gguf_model_add_shard(GgufModel *model, int fd, const char *path) {
    GgufFile shard;
    int r = gguf_read(&shard, fd, path);

    return take_shard(model, shard, r);
}

bool gguf_model_is_complete(const GgufModel *model) {
    return model->n_shards && model->n_shards == expected_shards(model->shards);
}

static int add_shard_at(GgufModel *model, const char *path, GgufShardReader read, void *context) {
    GgufFile shard = {.fd = -1};
    int r = read(&shard, path, context);

    return take_shard(model, shard, r);
}

static int read_whole_shard(GgufFile *ret, const char *path, void *unused) {
    size_t size;
    int fd = file_open_regular(path, &size);

    return fd < 0 ? fd : gguf_read(ret, fd, path);
}

int gguf_model_open(GgufModel *model, const char *given) {
    return gguf_model_read(model, given, read_whole_shard, NULL);
}

int gguf_model_read(GgufModel *model, const char *given, GgufShardReader read, void *context) {
    char linked[PATH_MAX], shard[PATH_MAX];
    const char *path = stores_linked_path(given, linked);
    size_t stem = gguf_shard_stem(path);
    int r = 0;

    if (!path[stem]) {
        r = add_shard_at(model, path, read, context);
        if (r == 0 && !gguf_model_is_complete(model))
            r = fail(EINVAL, "%s is a shard, but its name does not end like " SHARD_SUFFIX, path);
        return r;
    }
    while (r == 0 && !gguf_model_is_complete(model)) {
        snprintf(shard, sizeof(shard), "%.*s-%05zu%s", (int)stem, path, model->n_shards + 1,
                 path + stem + strlen("-00001"));
        r = add_shard_at(model, shard, read, context);
    }
    return r;
}

void gguf_model_close(GgufModel *model) {
    for (size_t i = 0; i < model->n_shards; i++)
        gguf_close(&model->shards[i]);
    free(model->shards);
    *model = (GgufModel){0};
}

/* A layer may route three times: for attention, for its experts, and for GroveMoE's chunk experts. */
static GgufPart part_of(const GgufTensor *tensor, size_t file) {
    const char *name = tensor->name;

    return (GgufPart){
        .tensor = tensor,
        .file = (uint32_t)file,
        .layer = text_starts_with(name, "blk.") ? (uint32_t)strtoul(name + strlen("blk."), NULL, 10) : 0,
        .router = strstr(name, "attn_")    ? 0
                  : strstr(name, "chexps") ? 2
                                           : 1,
    };
}

static int compare_groups(const GgufPart *a, const GgufPart *b) {
    if (a->layer != b->layer)
        return a->layer < b->layer ? -1 : 1;
    if (a->router != b->router)
        return a->router < b->router ? -1 : 1;
    return (a->tensor->dims[2] > b->tensor->dims[2]) - (a->tensor->dims[2] < b->tensor->dims[2]);
}

/* The parts of a group are sorted as gate, up, down. */
static int compare_parts(const void *left, const void *right) {
    const GgufPart *a = left, *b = right;
    int order = compare_groups(a, b);

    if (!order)
        order = !!strstr(a->tensor->name, "down") - !!strstr(b->tensor->name, "down");
    return order ? order : strcmp(a->tensor->name, b->tensor->name);
}

static int add_part(expertd_catalog *catalog, const GgufPart *part) {
    const GgufTensor *tensor = part->tensor;
    uint64_t n_experts = tensor->dims[2], length = tensor->size / n_experts;

    if (n_experts > MAX_EXPERTS)
        return fail(E2BIG, "%s has more than %d experts", tensor->name, MAX_EXPERTS);

    expertd_extent *extents = calloc(n_experts, sizeof(*extents));
    if (!extents)
        return fail_no_memory();
    for (uint64_t e = 0; e < n_experts; e++)
        extents[e] = (expertd_extent){tensor->offset + e * length, length, part->file};

    int r = part->starts_group ? expertd_catalog_add_group(catalog, part->layer, (uint32_t)n_experts) : 0;
    if (r >= 0)
        r = expertd_catalog_add_part(catalog, tensor->name, extents);
    free(extents);
    return r;
}

ssize_t gguf_model_parts(const GgufModel *model, GgufPart **ret) {
    size_t n_parts = 0, n_tensors = 1;

    for (size_t s = 0; s < model->n_shards; s++)
        n_tensors += model->shards[s].n_tensors;

    GgufPart *parts = *ret = calloc(n_tensors, sizeof(*parts));
    if (!parts)
        return fail_no_memory();
    for (size_t s = 0; s < model->n_shards; s++)
        for (size_t t = 0; t < model->shards[s].n_tensors; t++)
            if (gguf_tensor_is_experts(&model->shards[s].tensors[t]))
                parts[n_parts++] = part_of(&model->shards[s].tensors[t], s);
    qsort(parts, n_parts, sizeof(*parts), compare_parts);
    for (size_t i = 0; i < n_parts; i++)
        parts[i].starts_group = i == 0 || compare_groups(&parts[i - 1], &parts[i]) != 0;
    return n_parts ? (ssize_t)n_parts
                   : fail(ENODATA, "%s is a dense model: it has no experts to page", model->name);
}

int gguf_model_list_experts(const GgufModel *model, expertd_catalog *catalog) {
    GgufPart *parts = NULL;
    ssize_t n_parts = gguf_model_parts(model, &parts);
    int r = (int)MIN(n_parts, 0);

    for (ssize_t i = 0; r >= 0 && i < n_parts; i++)
        r = add_part(catalog, &parts[i]);
    free(parts);
    return MIN(r, 0);
}

int gguf_model_keep_shard(GgufModel *model, size_t index, expertd_catalog *catalog) {
    int r = expertd_catalog_add_file(catalog, model->shards[index].fd);

    close(model->shards[index].fd);
    model->shards[index].fd = -1;
    return MIN(r, 0);
}

int gguf_model_catalog(const GgufModel *model, expertd_catalog **ret) {
    expertd_catalog *catalog = NULL;
    int r = expertd_catalog_new(model->name, &catalog);

    for (size_t s = 0; r >= 0 && s < model->n_shards; s++)
        r = expertd_catalog_add_file(catalog, model->shards[s].fd);
    if (r >= 0)
        r = gguf_model_list_experts(model, catalog);
    if (r < 0) {
        expertd_catalog_unref(catalog);
        return r;
    }
    *ret = catalog;
    return 0;
}

int expertd_catalog_from_gguf(const char *path, expertd_catalog **ret) {
    GgufModel model = {0};
    int r = path && ret ? gguf_model_open(&model, path) : fail_null_argument();

    if (r == 0)
        r = gguf_model_catalog(&model, ret);
    gguf_model_close(&model);
    return r;
}

uint64_t gguf_model_expert_bytes(const GgufModel *model) {
    uint64_t bytes = 0;

    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++)
        for (size_t t = 0; t < shard->n_tensors; t++)
            if (gguf_tensor_is_experts(&shard->tensors[t]))
                bytes += shard->tensors[t].size;
    return bytes;
}

bool gguf_model_only_drafts(const GgufModel *model, const GgufTensor *tensor) {
    const uint64_t *values = model->shards[0].values;

    return values[GGUF_DRAFT_LAYERS] && values[GGUF_DRAFT_LAYERS] < values[GGUF_LAYERS] &&
           part_of(tensor, 0).layer >= values[GGUF_LAYERS] - values[GGUF_DRAFT_LAYERS];
}

bool gguf_model_has_tensor(const GgufModel *model, const char *name) {
    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++)
        for (size_t t = 0; t < shard->n_tensors; t++)
            if (strcmp(shard->tensors[t].name, name) == 0)
                return true;
    return false;
}
