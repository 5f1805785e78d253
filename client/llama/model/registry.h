/* Which addresses of this process are tensors of a paged model.
 *
 * llama.cpp maps each shard whole, then unmaps the head and the tail, and the next mapping may reuse those
 * addresses. So each tensor is tracked by itself, and a model lasts until its last tensor is unmapped.
 *
 * The registry owns the models, and any thread may ask it. Allocators call munmap(), so nothing is allocated
 * or freed under its lock. */
#pragma once

#include "client/formats/gguf_model.h"
#include "client/llama/compute/session.h"

/* The scheduler's last decision to compute one matrix of a group on a GPU. It only guides reading ahead. */
typedef struct {
    _Atomic uint64_t order; /* Later decisions have higher numbers, and 0 is none. */
    _Atomic uint32_t n_tokens;
} Offload;

typedef struct {
    GgufModel file;               /* It is open until the last shard is mapped. */
    expertd_catalog *new_catalog; /* It collects the shards until then. */
    pthread_t loader;
    SessionPool sessions;           /* Its catalog is NULL until then. */
    Offload (*offloads)[MAX_PARTS]; /* by group and part */
    unsigned n_mappings;
} PagedModel;

typedef struct {
    char *start;
    size_t size;
    PagedModel *model;
    uint64_t name_hash;
    GgufTensorKind kind;
    bool mapped;
    uint32_t group, part;         /* These are set for experts. */
    _Atomic uint64_t n_rows_read; /* For a table, since dense.c last took its pages out of the mapping. */
} MappedTensor;

uint64_t tensor_name_hash(const char *name);

/* Adds the model's newest shard, mapped at `base`. */
int registry_add(PagedModel *model, char *base);
/* Gives the tensors of a complete model their places in its new catalog, which goes to its sessions. */
void registry_complete(PagedModel *model);
/* The incomplete model that this thread is loading, if any. */
PagedModel *registry_loading(void);
void registry_forget(const char *start, size_t size);
/* Calls session_pool_forget() for each model. */
void registry_forget_context(const void *context);

/* Frees a model that has no mapping. */
void paged_model_free(PagedModel *model);

bool registry_is_empty(void);
/* The tensor of a complete model that starts at `address`. Valid for as long as the host keeps the model. */
MappedTensor *registry_find(const void *address);
/* The same for the tensor that holds the byte at `address`. */
MappedTensor *registry_find_around(const void *address);
/* The bytes of the model's tensor of this name and size, or NULL if it is not mapped. The search is slow. */
const void *registry_find_named(const void *model, const char *name, size_t size);
/* Calls `visit` for the tensors of complete models that no earlier call has seen. It must not allocate. */
void registry_visit_new_tensors(void (*visit)(MappedTensor *));
/* Narrows [*start, *end) to its first tensor of one of these `kinds`. False if it has none. */
bool registry_first_of(unsigned kinds, char **start, char **end);
