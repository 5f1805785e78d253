/* The memory that llama.cpp's compute buffers take for each token of a batch.
 *
 * It is estimated from the model's header. Too low an estimate would overrun the memory, and too high a one
 * only makes batches smaller. So a test checks that it is never below llama.cpp's own figure. */
#pragma once

#include "client/formats/gguf_model.h"

typedef struct {
    bool has_flash_attention;
    bool computes_all_logits; /* and not only those of a prompt's last token */
    bool reserves_all_logits;
    bool has_half_masks; /* Older builds keep each mask in two precisions, and copy both between backends. */
} BatchSettings;

/* On the CPU, what is reserved but never used takes no memory. A GPU's memory and --fit count it all. */
typedef struct {
    double used, reserved;
} BatchCost;

BatchCost batch_cost(const GgufModel *model, const BatchSettings *settings, uint64_t context_tokens);
