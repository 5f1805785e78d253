#include "client/ctl/sizing.h"

#include "base/macros.h"

/* For llama.cpp's code and compute buffers, and the daemon. A cache that takes the last of the memory is
 * slower than a smaller one. */
#define LEAST_MARGIN (256 * MIB)
#define LEAST_ARENA (64 * MIB)

Sizing sizing_for(const GgufModel *model, uint64_t n_tokens, uint64_t memory) {
    Sizing sizing = {.margin = memory / 2};

    if (model->n_shards) {
        sizing.margin = MAX(LEAST_MARGIN, memory / 10);
        sizing.dense = gguf_model_bytes(model, false);
        sizing.kv_cache = gguf_model_kv_bytes(model, n_tokens);
    }

    uint64_t rest = memory - MIN(memory, sizing.margin + sizing.dense);
    /* llama.cpp shortens a context of its own choice until it fits, and the estimate is high for models with
     * sliding windows or latent attention. */
    if (!n_tokens || sizing.kv_cache > rest)
        sizing.kv_cache = MIN(sizing.kv_cache, rest / 2);
    sizing.arena = MAX(align_down(rest - sizing.kv_cache, HUGE_PAGE), LEAST_ARENA);
    return sizing;
}
