/* Reads the header of one GGUF file, version 2 or 3. Nothing in the file is trusted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define GGUF_MAX_DIMS 4

typedef struct {
    char name[128];
    uint32_t type;
    uint64_t dims[GGUF_MAX_DIMS];
    uint64_t offset, size; /* in the file */
} GgufTensor;

/* The metadata that expertd uses; 0 where absent. Some may be arrays, with a value for each layer. */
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
    GGUF_DRAFT_LAYERS,
    GGUF_SHARED_KV_LAYERS,
    GGUF_LATENT_KEY_LENGTH,
    GGUF_INDEXER_KEY_LENGTH,
    GGUF_WINDOW,
    GGUF_WINDOW_PATTERN,
    GGUF_WINDOW_KEY_LENGTH,
    GGUF_WINDOW_VALUE_LENGTH,
    GGUF_RECURRENT_LAYERS,
    GGUF_SSM_KERNEL,
    GGUF_SSM_INNER,
    GGUF_SSM_STATE,
    GGUF_SSM_GROUPS,
    GGUF_KDA_HEAD_LENGTH,
    GGUF_SHORT_CONVOLUTION,
    GGUF_N_KEYS,
} GgufKey;

typedef struct {
    int fd;
    char *path;
    uint64_t size;
    uint64_t whole_size; /* where its last tensor ends */
    char architecture[32];
    uint64_t values[GGUF_N_KEYS]; /* An array gives its first. */
    struct {
        uint32_t *values;
        size_t n;
    } arrays[GGUF_N_KEYS];
    GgufTensor *tensors; /* by offset */
    size_t n_tensors;
} GgufFile;

bool gguf_has_magic(int fd);

/* Takes `fd`, even on failure; gguf_close() is safe either way. */
int gguf_read(GgufFile *file, int fd, const char *path);

/* Works like pread(), but fails with a negative errno and a cause. It may give less only at the end. */
typedef ssize_t (*GgufSource)(void *source, void *to, size_t size, uint64_t offset);
/* Reads a header whose tensors need not be there. The file has no descriptor, and no size. */
int gguf_read_header(GgufFile *file, GgufSource read, void *source, const char *path);
/* The source of a descriptor, to which `source` points. */
ssize_t gguf_source_fd(void *source, void *to, size_t size, uint64_t offset);

uint64_t gguf_layer_value(const GgufFile *file, GgufKey key, size_t layer);
void gguf_close(GgufFile *file);
