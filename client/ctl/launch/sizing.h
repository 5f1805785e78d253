/* How much memory a model needs beside the arena, and so how large an arena to suggest. */
#pragma once

#include "client/formats/gguf_model.h"

typedef struct {
    uint64_t dense, kv_cache, margin, arena;
} Sizing;

/* Set `kv_may_shrink` if the engine chooses the size of the context itself. */
Sizing sizing_for(uint64_t dense, uint64_t kv_cache, bool kv_may_shrink, uint64_t memory);
/* With `n_tokens` 0, llama.cpp chooses the context. `model` may be empty. */
Sizing sizing_for_gguf(const GgufModel *model, uint64_t n_tokens, uint64_t memory);
