/* The parts of a GGUF model that must not change under llama.cpp: the table of its tensors, and the weights
 * that are not paged. A lazy table is left out, since it is too large to read. */
#pragma once

#include "client/formats/gguf_model.h"

/* Has the model's catalog watch them, and lets it map the rest. Experts count among them if `is_uploaded`
 * says so of their name. */
int fixed_parts_watch(const GgufModel *model, expertd_catalog *catalog,
                      bool (*is_uploaded)(const char *name));
