/* Reads the header of one GGUF file, version 2 or 3. Nothing in the file is trusted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GGUF_MAX_DIMS 4

typedef struct {
    char name[128];
    uint32_t type;
    uint64_t dims[GGUF_MAX_DIMS];
    uint64_t offset, size; /* in the file */
} GgufTensor;

/* The metadata that expertd uses; 0 where absent. An array stands for its mean, rounded up. */
typedef enum {
    GGUF_ALIGNMENT,
    GGUF_SPLIT_NUMBER,
    GGUF_SPLIT_COUNT,
    GGUF_LAYERS,
    GGUF_CONTEXT_LENGTH,
    GGUF_EMBEDDING_LENGTH,
    GGUF_HEADS,
    GGUF_KV_HEADS,
    GGUF_KEY_LENGTH,
    GGUF_VALUE_LENGTH,
    GGUF_EXPERTS_USED,
    GGUF_N_KEYS,
} GgufKey;

typedef struct {
    int fd;
    char *path;
    uint64_t size;
    uint64_t values[GGUF_N_KEYS];
    GgufTensor *tensors; /* by offset */
    size_t n_tensors;
} GgufFile;

bool gguf_has_magic(int fd);

/* Takes `fd`, even on failure; gguf_close() is safe either way. */
int gguf_read(GgufFile *file, int fd, const char *path);
void gguf_close(GgufFile *file);
