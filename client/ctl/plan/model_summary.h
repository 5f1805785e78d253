/* A model's sizes, from its headers alone: those of files, of a download that is under way, or of a URL.
 * It reads no weights. The figures stay valid after it is closed, and only `gguf` goes. */
#pragma once

#include "client/ctl/plan/http.h"
#include "client/sizing/sizing.h"

typedef struct {
    char name[MODEL_NAME_BYTES];
    uint32_t n_groups, top_k; /* The second is 0 if it is not known. */
    uint32_t n_draft_groups;  /* They come last, and are counted nowhere else. */
    uint64_t n_experts, n_slices;
    uint64_t file_bytes, dense_bytes, expert_bytes;
    uint64_t token_bytes;   /* of the experts that one token uses */
    uint64_t missing_bytes; /* that local files still lack */
    char excess[96];        /* the limit of the daemon's that the model is past, if any */
    bool is_complete;       /* All its files are here, under their own names. */
    GgufModel gguf;         /* It has no shards for safetensors. */
} ModelSummary;

static inline ModelSizes model_summary_sizes(const ModelSummary *summary) {
    return (ModelSizes){&summary->gguf, summary->dense_bytes, summary->expert_bytes, summary->n_slices};
}

/* model_summary_close() is needed after a failure too. */
int model_summary_read(ModelSummary *summary, Http *http, const char *path_or_url);
/* The first shard may hold no tensors at all. Returns NULL unless the model is GGUF, here and complete. */
const char *model_summary_largest_file(const ModelSummary *summary);
void model_summary_close(ModelSummary *summary);
