/* A model that the user named, in any format that expertctl reads. */
#pragma once

#include "client/formats/gguf_model.h"
#include "client/mx/checkpoint.h"

typedef struct {
    char name[256];
    expertd_catalog *catalog;
    GgufModel gguf;
    expertd_mx_checkpoint *safetensors; /* set for safetensors, and then owns the catalog */
} Checkpoint;

bool checkpoint_is_safetensors(const char *path);
/* checkpoint_close() is needed after a failure too. */
int checkpoint_open(Checkpoint *model, const char *path);
void checkpoint_close(Checkpoint *model);

/* Opens it in the running daemon, and closes it again. It fails with -EPERM if that turns this user away. */
int checkpoint_try_in_daemon(const Checkpoint *model);

/* The paths of its shards, with symbolic links unresolved. NULL after the last. */
const char *checkpoint_file(const Checkpoint *model, size_t index);
uint64_t checkpoint_expert_bytes(const Checkpoint *model, uint32_t group, uint32_t expert);
