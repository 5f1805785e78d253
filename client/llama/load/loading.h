/* Follows llama.cpp's loader. It first asks the devices which weights they support, then maps the shards in
 * order, all on one thread. Programs that map a model without running it ask nothing, and are left alone. */
#pragma once

#include "client/llama/ggml.h"

/* The loader asked about a weight. */
void loading_note_probe(const Ggml *ggml);

/* It has put these experts on the CPU, for a real load or for --fit's dry run. */
void loading_note_experts(const Tensor *weights);
/* What the RAM is worth to that model: more by its experts, and less by the arena's room for them. */
size_t loading_memory_to_fit(size_t physical);

/* Whether an mmap() with these arguments may be a loader's. */
bool loading_may_be_model(size_t length, int protection, int flags, int fd, int64_t offset);

typedef enum { LOADING_PAGED, LOADING_UNTOUCHED, LOADING_REFUSED } LoadingVerdict;

/* The file is mapped at `base`, and nothing of it has been read. */
LoadingVerdict loading_note_mapping(int fd, char *base);
