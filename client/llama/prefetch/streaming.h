/* Streamed prompts: a batch that uses most of one layer's experts will use most of the next layer's, so that
 * layer is read whole while this one is computed. */
#pragma once

#include "base/array.h"
#include "client/lib/include/expertd.h"

/* Call it after expertd_acquire(). `next` has the group and the parts of the following layer. The model's
 * last layer must not be given, since llama.cpp computes it only for the tokens whose logits are wanted. */
void streaming_read_next(Scratch *all_experts, const expertd_catalog *catalog, expertd_model *model,
                         const expertd_request *current, expertd_request next);
