/* A GGUF model: its shards, and which of their tensors are experts. It holds only headers and descriptors,
 * and belongs to whoever opened it. Its experts become a catalog, with a group for each routing decision. */
#pragma once

#include "client/formats/gguf.h"
#include "client/lib/include/expertd.h"

#define MODEL_NAME_BYTES 256

typedef struct {
    char name[MODEL_NAME_BYTES];
    GgufFile *shards;
    size_t n_shards, shards_capacity;
} GgufModel;

/* Whether a tensor of this name and shape holds one matrix per expert. */
bool gguf_is_experts(const char *name, uint64_t third_dimension, uint64_t fourth_dimension);

static inline bool gguf_tensor_is_experts(const GgufTensor *tensor) {
    return tensor->size && gguf_is_experts(tensor->name, tensor->dims[2], tensor->dims[3]);
}

/* llama.cpp may leave a lazy table on disk, and read the few rows that each token needs. */
typedef enum { TENSOR_DENSE = 1, TENSOR_EXPERTS = 2, TENSOR_LAZY_TABLE = 4 } GgufTensorKind;

GgufTensorKind gguf_tensor_kind(const GgufTensor *tensor);

/* What people call the model whose first file this is. */
void gguf_model_name(const char *path, char *ret, size_t size);

/* Makes room for the descriptors of the model that this shard begins. Fails with -E2BIG or -EMFILE for a
 * model that is whole but cannot be paged. */
int gguf_check_shard_count(const GgufFile *first);

/* Reads the next shard, and takes `fd`. The model must be zeroed before the first. */
int gguf_model_add_shard(GgufModel *model, int fd, const char *path);
bool gguf_model_is_complete(const GgufModel *model);
/* Reads the file into a zeroed model and, if it is a shard, all of its siblings. */
int gguf_model_open(GgufModel *model, const char *given);
/* Reads one shard for gguf_model_read(). gguf_close() must be safe after a failure too. */
typedef int (*GgufShardReader)(GgufFile *ret, const char *path, void *context);
/* The same for files that `read` finds by their paths. */
int gguf_model_read(GgufModel *model, const char *given, GgufShardReader read, void *context);
/* Returns the length of `path` before a suffix like -00001-of-00002.gguf, or all of it if there is none. */
size_t gguf_shard_stem(const char *path);
/* Leaves the model zeroed. Also needed after a failure. */
void gguf_model_close(GgufModel *model);

/* A tensor of experts, which is one part of a group. */
typedef struct {
    const GgufTensor *tensor;
    uint32_t file, layer;
    unsigned router; /* This numbers the layer's routing decisions, in order of use. */
    bool starts_group;
} GgufPart;

/* Lists them in the catalog's order, for free(), and returns their number. -ENODATA for a dense model. */
ssize_t gguf_model_parts(const GgufModel *model, GgufPart **ret);
/* Files are numbered as the shards are. -ENODATA for a dense model. */
int gguf_model_catalog(const GgufModel *model, expertd_catalog **ret);
/* These two do the same in steps, so that no shard is open twice. The first closes the shard's descriptor. */
int gguf_model_keep_shard(GgufModel *model, size_t index, expertd_catalog *catalog);
int gguf_model_list_experts(const GgufModel *model, expertd_catalog *catalog);

uint64_t gguf_model_expert_bytes(const GgufModel *model);
/* Whether the tensor belongs to the last layers, which predict further tokens for speculative decoding. */
bool gguf_model_only_drafts(const GgufModel *model, const GgufTensor *tensor);
bool gguf_model_has_tensor(const GgufModel *model, const char *name);
