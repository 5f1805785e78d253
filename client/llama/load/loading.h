/* Follows llama.cpp's loader. It first asks the devices which weights they support, then maps the shards in
 * order, all on one thread. Programs that map a model without running it ask nothing, and are left alone. */
#pragma once

#include "client/llama/ggml.h"

/* Records that the loader has asked whether a device supports a weight. */
void loading_note_probe(const Ggml *ggml);

/* Records that the loader has put these experts on the CPU, in a real load or in --fit's dry run. */
void loading_note_experts(const Tensor *weights);
/* Returns the RAM to report to --fit. The experts' size is added, since they need none, and only the part
 * of the arena that never gives way is taken off. */
size_t loading_memory_to_fit(size_t physical);

/* Whether an mmap() with these arguments may be a loader's. */
bool loading_may_be_model(size_t length, int protection, int flags, int fd, int64_t offset);

typedef enum { LOADING_PAGED, LOADING_UNTOUCHED, LOADING_REFUSED } LoadingVerdict;

/* Decides what to do with a file that has just been mapped at `base`, and not yet read. */
LoadingVerdict loading_note_mapping(int fd, char *base);
