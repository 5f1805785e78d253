/* A model's files, in GGUF or safetensors, and how to find them from what the user calls the model. It
 * owns their descriptors and the catalog of their slices. */
#pragma once

#include <limits.h>
#include <stdbool.h>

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

/* Whether `model` is no file here, and may be a name or an id. Ollama's names can hold slashes. */
bool checkpoint_is_name(const char *model);

/* Finds a model's file. It gives a path as it is. A name is looked for in the daemon, and then among the
 * downloaded models. */
int checkpoint_find(const char *model, char ret[PATH_MAX]);
