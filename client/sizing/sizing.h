/* Whether a model fits in so much memory, and how large an arena to expect. It is only an estimate: the
 * daemon measures. */
#pragma once

#include "base/macros.h"
#include "base/system.h"
#include "client/sizing/context.h"

typedef struct {
    const GgufModel *gguf; /* It has no shards if the model is of another kind. */
    uint64_t dense_bytes, expert_bytes, n_slices;
} ModelSizes;

/* It leaves out a lazy table, and layers that only draft, which llama.cpp does not load by default. */
ModelSizes model_sizes(const GgufModel *model);

/* The arena that holds every expert. Direct reads widen each slice by up to 4 KiB at either end. */
static inline uint64_t model_arena_bytes(const ModelSizes *model) {
    return align_up(model->expert_bytes + model->n_slices * 8 * KIB, huge_page_size());
}

typedef struct {
    uint64_t memory;
    uint64_t n_tokens; /* 0 to have a context chosen */
    uint64_t arena;    /* the most that it may take; 0 for no limit */
    CacheSettings cache;
    uint64_t gpu_bytes; /* of the dense weights and the context, which lie in a GPU's memory instead */
} SizingRequest;

typedef struct {
    uint64_t n_tokens; /* 0 if the KV cache is not known */
    uint64_t kv_cache, state, margin, arena;
    uint64_t spare;           /* what the dense weights, the context and the margin leave */
    uint64_t needed;          /* with the smallest arena */
    uint64_t largest_context; /* up to the model's own; 0 if none fits */
    bool fits, is_kv_rough;
    bool is_hopeless;  /* The context alone does not fit, and no page of it can give way. */
    bool is_shortened; /* The chosen context is less than the model's own. */
} Sizing;

Sizing sizing_for(const ModelSizes *model, const SizingRequest *request);

typedef struct {
    char text[96];
} SizingAdvice;

/* What to change if it does not fit. */
SizingAdvice sizing_advice(const Sizing *sizing);
