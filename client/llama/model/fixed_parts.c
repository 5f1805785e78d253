#include "client/llama/model/fixed_parts.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/system.h"

static uint64_t layout_of(const GgufFile *file) {
    uint64_t hash = 0;

    for (const GgufTensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash = XXH64(t->name, strlen(t->name), hash);
        hash = XXH64((uint64_t[]){t->type, t->offset}, 2 * sizeof(uint64_t), hash);
        hash = XXH64(t->dims, sizeof(t->dims), hash);
    }
    return hash;
}

static int read_layout(int fd, const char *path, uint64_t *ret) {
    GgufFile file;
    int r = gguf_read(&file, fd, path);

    *ret = layout_of(&file);
    file.fd = -1;
    gguf_close(&file);
    return r;
}

int fixed_parts_watch(const GgufModel *model, expertd_catalog *catalog,
                      bool (*is_uploaded)(const char *name)) {
    size_t n_tensors = 1, n_fixed = 0, n_paged = 0;
    uint64_t dense_bytes = 0;

    for (size_t s = 0; s < model->n_shards; s++)
        n_tensors += model->shards[s].n_tensors;

    uint64_t *layouts = calloc(model->n_shards + 1, sizeof(*layouts));
    expertd_extent *fixed = calloc(2 * n_tensors, sizeof(*fixed)), *paged = fixed ? fixed + n_tensors : NULL;
    int r = layouts && fixed ? 0 : fail_no_memory();
    for (uint32_t s = 0; r == 0 && s < model->n_shards; s++) {
        const GgufFile *shard = &model->shards[s];

        layouts[s] = layout_of(shard);
        for (const GgufTensor *t = shard->tensors; t < shard->tensors + shard->n_tensors; t++)
            if (gguf_tensor_is_experts(t) && !is_uploaded(t->name)) {
                paged[n_paged++] = (expertd_extent){t->offset, t->size, s};
            } else if (gguf_tensor_kind(t) != TENSOR_LAZY_TABLE) {
                fixed[n_fixed++] = (expertd_extent){t->offset, t->size, s};
                dense_bytes += gguf_tensor_is_experts(t) ? 0 : t->size;
            }
    }
    /* A model that is wholly on GPUs never reads its file again. */
    if (r == 0)
        r = expertd_catalog_watch(catalog, layouts, read_layout, fixed, n_paged ? n_fixed : 0);
    if (r == 0)
        r = expertd_catalog_allow_mapping(catalog, paged, n_paged, dense_bytes);
    free(layouts);
    free(fixed);
    return r;
}
