/* Whether a model fits in so much memory, and how large an arena to expect. It is only an estimate, for
 * `plan`: the daemon measures. */
#pragma once

#include "client/ctl/plan/context.h"
#include "client/ctl/plan/outline.h"

typedef struct {
    uint64_t memory;
    uint64_t n_tokens; /* 0 to have a context chosen */
    uint64_t arena;    /* the most that it may take; 0 for no limit */
    CacheSettings cache;
} SizingRequest;

typedef struct {
    uint64_t n_tokens; /* 0 if the KV cache is not known */
    uint64_t kv_cache, state, margin, arena;
    uint64_t needed;          /* with the smallest arena */
    uint64_t largest_context; /* up to the model's own; 0 if none fits */
    bool fits, is_kv_rough;
    bool is_shortened; /* The chosen context is less than the model's own. */
} Sizing;

Sizing sizing_for(const Outline *model, const SizingRequest *request);
