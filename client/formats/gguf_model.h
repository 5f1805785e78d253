/* A GGUF model: its shards, and which of their tensors are experts. */
#pragma once

#include "client/formats/gguf.h"
#include "client/lib/include/expertd.h"

typedef struct {
    char name[256];
    GgufFile *shards;
    size_t n_shards, shards_capacity;
} GgufModel;

/* Whether a tensor of this name and shape holds one matrix per expert. */
bool gguf_is_experts(const char *name, uint64_t third_dimension, uint64_t fourth_dimension);

static inline bool gguf_tensor_is_experts(const GgufTensor *tensor) {
    return tensor->size && gguf_is_experts(tensor->name, tensor->dims[2], tensor->dims[3]);
}

/* Reads the next shard, and takes `fd`. The model must be zeroed before the first. */
int gguf_model_add_shard(GgufModel *model, int fd, const char *path);
bool gguf_model_is_complete(const GgufModel *model);
/* Reads the file into a zeroed model and, if it is a shard, all of its siblings. */
int gguf_model_open(GgufModel *model, const char *path);
/* Leaves the model zeroed. Also needed after a failure. */
void gguf_model_close(GgufModel *model);

/* Files are numbered as the shards are. -ENODATA for a dense model. */
int gguf_model_catalog(const GgufModel *model, expertd_catalog **ret);

uint64_t gguf_model_bytes(const GgufModel *model, bool of_experts);
/* Estimates a 16-bit KV cache. With `n_tokens` 0, it takes the context that the model was trained for. */
uint64_t gguf_model_kv_bytes(const GgufModel *model, uint64_t n_tokens);
