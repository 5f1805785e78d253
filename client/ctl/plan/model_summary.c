#include "client/ctl/plan/model_summary.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/model/checkpoint.h"
#include "proto/bounds.h"

/* llama.cpp, browsers and download managers add these to a file's name until it is complete. */
static const char *const unfinished[] = {".downloadInProgress", ".part", ".partial", ".crdownload",
                                         ".incomplete"};

typedef struct {
    Http *http;
    const char *query; /* It follows each shard's URL. */
} ShardSite;

static int read_remote_shard(GgufFile *ret, const char *url, void *context) {
    const ShardSite *site = context;
    HttpFile file = {site->http};

    if (asprintf(&file.url, "%s%s", url, site->query) < 0)
        return fail_no_memory();

    int r = gguf_read_header(ret, http_file_read, &file, url);
    http_file_close(&file);
    return r;
}

static int read_url(ModelSummary *summary, Http *http, const char *given) {
    size_t length = strcspn(given, "?#");
    const char *page = text_starts_with(given, http_hub_endpoint().text)
                           ? memmem(given, length, "/blob/", strlen("/blob/"))
                           : NULL;
    size_t before = page ? (size_t)(page - given) : length, after = page ? before + strlen("/blob/") : length;
    char url[PATH_MAX];

    /* A browser shows the address of a file's page on the Hub, and not of the file. */
    if (snprintf(url, sizeof(url), "%.*s%s%.*s", (int)before, given, page ? "/resolve/" : "",
                 (int)(length - after), given + after) >= PATH_MAX)
        return fail(ENAMETOOLONG, "the URL is too long");
    return gguf_model_read(&summary->gguf, url, read_remote_shard, &(ShardSite){http, given + length});
}

static int read_local_shard(GgufFile *ret, const char *whole_path, void *context) {
    ModelSummary *summary = context;
    char path[PATH_MAX + 32];
    size_t size = 0;

    snprintf(path, sizeof(path), "%s", whole_path);
    for (size_t i = 0; i < N_ELEMENTS(unfinished) && access(path, F_OK) < 0; i++)
        snprintf(path, sizeof(path), "%s%s", whole_path, unfinished[i]);

    int fd = file_open_regular(access(path, F_OK) == 0 ? path : whole_path, &size);
    if (fd == -ENOENT && whole_path[gguf_shard_stem(whole_path)])
        return fail(ENOENT, "%s; until each shard has begun to arrive, give the model's URL or repository",
                    error_text());
    if (fd < 0)
        return fd;

    int r = gguf_read_header(ret, gguf_source_fd, &fd, whole_path);
    summary->missing_bytes += ret->whole_size - MIN(ret->whole_size, size);
    summary->is_complete &= !summary->missing_bytes && strcmp(path, whole_path) == 0;
    close(fd);
    return r;
}

static int read_files(ModelSummary *summary, const char *given) {
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s", given);
    for (size_t i = 0; i < N_ELEMENTS(unfinished); i++)
        if (text_ends_with(path, unfinished[i]))
            path[strlen(path) - strlen(unfinished[i])] = '\0';
    summary->is_complete = true;
    return gguf_model_read(&summary->gguf, path, read_local_shard, summary);
}

static void add_part(ModelSummary *summary, uint64_t n_experts, uint64_t bytes, bool starts_group) {
    summary->n_groups += starts_group;
    summary->n_experts += starts_group ? n_experts : 0;
    summary->n_slices += n_experts;
    summary->expert_bytes += bytes;
    summary->token_bytes += bytes / MAX(n_experts, 1) * MIN(summary->top_k, n_experts);
}

/* A catalog would refuse these too, but it needs the files. */
static void check_limits(ModelSummary *summary, const GgufPart *parts, size_t n_parts) {
    struct {
        const char *what;
        uint64_t most, found;
    } groups = {"layers with experts", MAX_GROUPS}, matrices = {"matrices in an expert", MAX_PARTS},
      experts = {"experts in a layer", MAX_EXPERTS}, slices = {"matrices of experts", MAX_SLICES},
      bytes = {"bytes in a matrix of an expert", MAX_SLICE_BYTES},
      *limits[] = {&groups, &matrices, &experts, &slices, &bytes};

    for (size_t i = 0, first = 0; i < n_parts; i++) {
        const GgufTensor *tensor = parts[i].tensor;

        first = parts[i].starts_group ? i : first;
        groups.found += parts[i].starts_group;
        matrices.found = MAX(matrices.found, i - first + 1);
        experts.found = MAX(experts.found, tensor->dims[2]);
        slices.found += tensor->dims[2];
        bytes.found = MAX(bytes.found, tensor->size / tensor->dims[2]);
    }
    for (size_t i = 0; i < N_ELEMENTS(limits) && !*summary->excess; i++)
        if (limits[i]->found > limits[i]->most)
            snprintf(summary->excess, sizeof(summary->excess),
                     "%" PRIu64 " %s, and expertd takes at most %" PRIu64, limits[i]->found, limits[i]->what,
                     limits[i]->most);
}

static int sum_gguf(ModelSummary *summary) {
    const GgufModel *model = &summary->gguf;
    GgufPart *parts = NULL;
    ssize_t n_parts = gguf_model_parts(model, &parts);

    text_copy_plain(summary->name, sizeof(summary->name), model->name);
    summary->top_k = (uint32_t)model->shards[0].values[GGUF_EXPERTS_USED];
    summary->dense_bytes = model_sizes(model).dense_bytes;
    for (size_t i = 0; i < model->n_shards; i++)
        summary->file_bytes += model->shards[i].whole_size;
    for (ssize_t i = 0; i < n_parts; i++)
        if (gguf_model_only_drafts(model, parts[i].tensor))
            summary->n_draft_groups += parts[i].starts_group;
        else
            add_part(summary, parts[i].tensor->dims[2], parts[i].tensor->size, parts[i].starts_group);
    check_limits(summary, parts, (size_t)MAX(n_parts, 0));
    free(parts);
    return (int)MIN(n_parts, 0);
}

static int read_safetensors(ModelSummary *summary, const char *path) {
    expertd_mx_checkpoint *checkpoint = NULL;
    int r = checkpoint_read(path, &checkpoint);

    if (r < 0)
        return r;

    const expertd_catalog *catalog = checkpoint->catalog;
    text_copy_plain(summary->name, sizeof(summary->name), checkpoint->name);
    summary->top_k = checkpoint->config.top_k;
    summary->dense_bytes = checkpoint->other_bytes;
    for (size_t i = 0; i < checkpoint->shards.n_files; i++)
        summary->file_bytes += checkpoint->shards.files[i].size;
    for (uint32_t group = 0; group < expertd_catalog_n_groups(catalog); group++)
        for (uint32_t part = 0, n = expertd_catalog_n_experts(catalog, group); part < N_PARTS; part++)
            add_part(summary, n, n * expertd_catalog_extents(catalog, group, part)->length, part == 0);
    expertd_mx_checkpoint_close(checkpoint);
    return 0;
}

int model_summary_read(ModelSummary *summary, Http *http, const char *path_or_url) {
    bool is_remote = http_is_url(path_or_url);

    *summary = (ModelSummary){0};
    if (!is_remote && checkpoint_is_safetensors(path_or_url))
        return read_safetensors(summary, path_or_url);

    int r = is_remote ? read_url(summary, http, path_or_url) : read_files(summary, path_or_url);
    return r < 0 ? r : sum_gguf(summary);
}

const char *model_summary_largest_file(const ModelSummary *summary) {
    const GgufFile *shards = summary->gguf.shards, *largest = shards;

    for (size_t i = 1; i < summary->gguf.n_shards; i++)
        largest = shards[i].whole_size > largest->whole_size ? &shards[i] : largest;
    return summary->is_complete ? largest->path : NULL;
}

void model_summary_close(ModelSummary *summary) {
    gguf_model_close(&summary->gguf);
}
