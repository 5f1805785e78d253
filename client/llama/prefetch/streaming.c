#include "client/llama/prefetch/streaming.h"

#include "base/clock.h"
#include "base/size.h"
#include "client/llama/notice.h"

/* Below these, reading a whole layer would waste more than it gains. */
#define LEAST_TOKENS 16
#define LEAST_PERCENT_USED 80

/* A batch that waits for less than this, or for less than a third of its time, is not worth a word. */
#define LEAST_STALL SECOND
#define LARGEST_ADVISED_BATCH 8192

/* A larger batch reads no more, so the advice is one that computes for as long as this one took. */
static void advise_batch(const Streaming *streaming, uint64_t elapsed, uint64_t stalled, uint64_t bytes) {
    uint32_t factor = 2;

    if (stalled < LEAST_STALL || stalled < elapsed / 3 ||
        streaming->n_tokens * factor > LARGEST_ADVISED_BATCH)
        return;
    while (factor * (elapsed - MIN(stalled, elapsed)) < elapsed &&
           streaming->n_tokens * factor * 2 <= LARGEST_ADVISED_BATCH)
        factor *= 2;
    NOTICE_ONCE(
        "prompts are limited by the disk: a batch of %u tokens read %s; -b %u -ub %u would read about 1/%u "
        "as much for a long prompt",
        streaming->n_tokens, size_format(bytes).text, streaming->n_tokens * factor,
        streaming->n_tokens * factor, factor);
}

/* Two batches of one size in a row are full ones, of a prompt that is longer than -ub. */
static void begin_batch(Streaming *streaming, const StreamedModel *model, const expertd_request *current) {
    uint64_t now = now_ns(), stall_ns = expertd_get_counter(model->client, EXPERTD_STALL_NS),
             bytes_read = expertd_get_counter(model->client, EXPERTD_BYTES_READ);

    if (current->n_tokens == streaming->n_tokens && model->expert_bytes > expertd_arena_bytes(model->client))
        advise_batch(streaming, now - streaming->began_at, stall_ns - streaming->stall_ns,
                     bytes_read - streaming->bytes_read);
    streaming->n_tokens = current->n_tokens;
    streaming->began_at = now;
    streaming->stall_ns = stall_ns;
    streaming->bytes_read = bytes_read;
}

void streaming_read_next(Streaming *streaming, const StreamedModel *model, const expertd_request *current,
                         expertd_request next) {
    if (current->n_tokens < LEAST_TOKENS) {
        streaming->n_tokens = 0;
        return;
    }
    if (!streaming->n_tokens || current->group <= streaming->last_group)
        begin_batch(streaming, model, current);
    streaming->last_group = current->group;
    if (current->n_experts * 100 <
        expertd_catalog_n_experts(model->catalog, current->group) * LEAST_PERCENT_USED)
        return;

    next.n_experts = expertd_catalog_n_experts(model->catalog, next.group);

    uint32_t *experts = scratch_reserve(&streaming->all_experts, next.n_experts * sizeof(uint32_t));
    for (uint32_t i = 0; experts && i < next.n_experts; i++)
        experts[i] = i;
    next.experts = experts;
    expertd_prefetch(model->model, &next, NULL);
}
