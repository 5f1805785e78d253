#include "client/sizing/batch.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/text.h"

/* So many activations of a layer's greatest width are alive at once. A recurrent layer has more steps. These
 * follow from llama.cpp's graphs and not from the machine, and the test of the estimate bounds them. */
#define LIVE_ROWS 5
#define LIVE_RECURRENT_ROWS 16
/* llama.cpp's allocator leaves gaps, which are never touched. */
#define WITH_GAPS 1.125

/* In values for each token. */
typedef struct {
    double experts, widest, recurrent, vocabulary;
    bool scores_whole_context; /* An indexer does so even with flash attention. */
} Widths;

static void note_tensor(Widths *widths, const GgufTensor *tensor, double embedding) {
    double longest = (double)MAX(tensor->dims[0], tensor->dims[1]);

    if (strcmp(tensor->name, "token_embd.weight") == 0)
        widths->vocabulary = (double)tensor->dims[1];
    if (!text_starts_with(tensor->name, "blk.") || strstr(tensor->name, ".nextn."))
        return;
    /* Each chosen expert has its output, beside either its gate, up and their product, or a weighted copy. */
    if (gguf_tensor_is_experts(tensor) && strstr(tensor->name, "down"))
        widths->experts = fmax(widths->experts, embedding + fmax(3 * (double)tensor->dims[0], embedding));
    else if (!gguf_tensor_is_experts(tensor))
        widths->widest = fmax(widths->widest, longest);
    if (strstr(tensor->name, ".ssm_"))
        widths->recurrent = fmax(widths->recurrent, longest);
    widths->scores_whole_context |= !!strstr(tensor->name, "indexer");
}

BatchCost batch_cost(const GgufModel *model, const BatchSettings *settings, uint64_t context_tokens) {
    const uint64_t *values = model->shards[0].values;
    double embedding = (double)values[GGUF_EMBEDDING_LENGTH], heads = 1, context = (double)context_tokens;
    /* Lightning attention scores each token of a batch against all the others. */
    Widths widths = {.widest = embedding,
                     .scores_whole_context = strcmp(model->shards[0].architecture, "minimax-01") == 0};

    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++)
        for (size_t i = 0; i < shard->n_tensors; i++)
            note_tensor(&widths, &shard->tensors[i], embedding);
    for (size_t layer = 0; layer < MAX(model->shards[0].arrays[GGUF_HEADS].n, 1); layer++)
        heads = fmax(heads, (double)gguf_layer_value(model->shards, GGUF_HEADS, layer));
    widths.widest = fmax(widths.widest, heads * (double)values[GGUF_KEY_LENGTH]);

    /* llama.cpp turns flash attention off for Grok. */
    bool keeps_scores = !settings->has_flash_attention || widths.scores_whole_context ||
                        strcmp(model->shards[0].architecture, "grok") == 0;
    double layer = (double)values[GGUF_EXPERTS_USED] * widths.experts + LIVE_ROWS * widths.widest +
                   LIVE_RECURRENT_ROWS * widths.recurrent;
    double scores = keeps_scores ? (widths.scores_whole_context ? 2 : 1) * (heads + 1) * context : 0;
    /* A mask of halves takes half a float, and two in both precisions take 3. A window has its own. */
    double masks = context * (settings->has_half_masks ? 0.5 : 3) * (values[GGUF_WINDOW] ? 2 : 1);
    double head = widths.vocabulary + 2 * LIVE_ROWS * embedding;
    double with_logits = fmax(layer + scores, head) + masks, without = layer + scores + masks;

    /* Logits that are computed are also copied out. */
    if (settings->computes_all_logits)
        without = with_logits += widths.vocabulary;
    return (BatchCost){without * sizeof(float),
                       (settings->reserves_all_logits ? with_logits : without) * WITH_GAPS * sizeof(float)};
}
