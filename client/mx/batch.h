/* Some tokens on their way through one MLP, and the steps that take them there. Each step only overwrites its
 * own results, so it can be done again. Every sum has one order, whatever the threads and the blocks. */
#pragma once

#include "client/mx/engine.h"

/* A caller's workspace, or with `next` NULL only a count of what it would have to hold. */
typedef struct {
    char *next;
    size_t used;
} Workspace;

Workspace workspace_over(void *memory);
void *workspace_take(Workspace *workspace, size_t bytes);

/* Who does a step: all of the engine's threads, or only the one that calls. */
typedef struct {
    expertd_mx_engine *engine;
    float *scratch; /* scratch_floats() for each thread */
    size_t most_tokens;
    bool alone;
    unsigned thread;
} Team;

Team team_new(expertd_mx_engine *engine, size_t most_tokens, Workspace *workspace);

typedef struct {
    size_t n_tokens, n_padded;
    size_t panel_width;                 /* of all panels but the last */
    float *inputs, *gate, *up, *middle; /* panel after panel, of H, I, I and I values a token */
} Batch;

/* Without its buffers. `by_dots` must be the same for all batches that are to round alike. */
Batch batch_of(const VectorPath *path, size_t n_tokens, bool by_dots);

static inline bool path_prefers_dots(const VectorPath *path, size_t n_tokens) {
    return n_tokens <= path->lanes / 4;
}

void batch_load(const Team *team, const Batch *batch, const Input *input);
/* Gate or up: `results` is the batch's buffer of that name. */
void batch_project(const Team *team, const Batch *batch, const Matrix *matrix, float *results);
/* From gate and up to the re-quantised middle. `like` is either of those matrices. */
void batch_activate(const Team *team, const Batch *batch, const Matrix *like,
                    expertd_mx_activation activation);
void batch_finish(const Team *team, const Batch *batch, const Matrix *down, const Output *output);

/* Decodes the whole matrix into `to`, for batches that each run alone. */
void matrix_hoist(const Team *team, Matrix *matrix, float *to);
