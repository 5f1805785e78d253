/* Usage: batch_cost MODEL CONTEXT on|off
 * Prints the bytes that a current llama.cpp is expected to reserve for each token of a batch, with or without
 * flash attention. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/sizing/batch.h"

int main(int argc, char **argv) {
    GgufModel model = {0};
    bool has_experts = argc == 4 && gguf_model_open(&model, argv[1]) == 0 && gguf_model_expert_bytes(&model);

    if (has_experts) {
        BatchSettings settings = {strcmp(argv[3], "on") == 0, .reserves_all_logits = true,
                                  .has_half_masks = true};

        printf("%.0f\n", batch_cost(&model, &settings, strtoull(argv[2], NULL, 10)).reserved);
    }
    gguf_model_close(&model);
    return has_experts ? EXIT_SUCCESS : EXIT_FAILURE;
}
