#include "client/llama/prefetch/streaming.h"

/* Below these, reading a whole layer would waste more than it gains. */
#define LEAST_TOKENS 16
#define LEAST_PERCENT_USED 80

void streaming_read_next(Scratch *all_experts, const expertd_catalog *catalog, expertd_model *model,
                         const expertd_request *current, expertd_request next) {
    if (current->n_tokens < LEAST_TOKENS ||
        current->n_experts * 100 < expertd_catalog_n_experts(catalog, current->group) * LEAST_PERCENT_USED)
        return;

    next.n_experts = expertd_catalog_n_experts(catalog, next.group);

    uint32_t *experts = scratch_reserve(all_experts, next.n_experts * sizeof(uint32_t));
    for (uint32_t i = 0; experts && i < next.n_experts; i++)
        experts[i] = i;
    next.experts = experts;
    expertd_prefetch(model, &next, NULL);
}
