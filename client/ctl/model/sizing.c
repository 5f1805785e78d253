#include "client/ctl/model/sizing.h"

#include "base/macros.h"

/* The margin is for llama.cpp's code and compute buffers, and for the daemon. An arena that takes the last of
 * the memory is slower than a smaller one. */
#define LEAST_MARGIN (256 * MIB)
#define LEAST_ARENA (64 * MIB)

Sizing sizing_for(uint64_t dense, uint64_t kv_cache, bool kv_may_shrink, uint64_t memory) {
    Sizing sizing = {.dense = dense, .kv_cache = kv_cache, .margin = MAX(LEAST_MARGIN, memory / 10)};
    uint64_t rest = memory - MIN(memory, sizing.margin + dense);

    /* llama.cpp shortens a context of its own choice until it fits, and the estimate is high for models with
     * sliding windows or latent attention. */
    if (kv_may_shrink || kv_cache > rest)
        sizing.kv_cache = MIN(kv_cache, rest / 2);
    sizing.arena = MAX(align_down(rest - sizing.kv_cache, HUGE_PAGE), LEAST_ARENA);
    return sizing;
}
