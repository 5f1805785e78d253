/* The memory that llama.cpp takes for a context: its KV cache, and the state of recurrent layers. It follows
 * llama.cpp's own rules from the header alone, and a test compares the two for each architecture. */
#pragma once

#include "client/formats/gguf_model.h"
#include "client/formats/gguf_types.h"

/* llama.cpp rounds every context up to a multiple of this. */
#define CONTEXT_STEP 256
/* These are its default for -ub, and its limit for -np. */
#define DEFAULT_BATCH 512
#define MOST_SEQUENCES 256

typedef struct {
    GgufType key_type, value_type;
    uint64_t n_sequences;  /* The context is divided among them. */
    bool has_full_windows; /* as with --swa-full */
} CacheSettings;

typedef struct {
    double full_bytes;      /* for each token of the context */
    double window_bytes;    /* for each token that a sliding window keeps */
    uint64_t window_tokens; /* A window's cache also holds a batch. */
    uint64_t n_sequences;
    double state_bytes;
    uint64_t trained_tokens; /* 0 if the model does not say */
    bool is_rough;
} ContextCost;

/* `name` is as for llama.cpp's --cache-type-k. With NULL, it gives the default. */
int cache_type_parse(const char *name, GgufType *ret);

ContextCost context_cost(const GgufModel *model, const CacheSettings *settings);
uint64_t context_kv_bytes(const ContextCost *cost, uint64_t n_tokens);
uint64_t context_state_bytes(const ContextCost *cost);
