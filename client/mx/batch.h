/* Some tokens on their way through one MLP, and the steps that take them there. Each step only overwrites its
 * own results, so it can be done again. Every sum has one order, whatever the threads and the blocks. */
#pragma once

#include "base/macros.h"
#include "client/mx/engine.h"

/* Hands out parts of a caller's workspace. With `next` NULL, it only counts the bytes needed. */
typedef struct {
    char *next;
    size_t used;
} Workspace;

Workspace workspace_over(void *memory);
void *workspace_take(Workspace *workspace, size_t bytes);

/* The threads that do a step: all of the engine's, or only the one that calls. */
typedef struct {
    expertd_mx_engine *engine;
    float *scratch; /* scratch_floats() for each thread */
    size_t most_tokens;
    bool alone;
    unsigned thread;
} Workers;

Workers workers_new(expertd_mx_engine *engine, size_t most_tokens, Workspace *workspace);

typedef struct {
    size_t n_tokens, n_padded;
    size_t panel_width;                 /* of all panels but the last */
    float *inputs, *gate, *up, *middle; /* panel after panel, of H, I, I and I values a token */
    bool keeps_floats;                  /* The middle is not rounded to FP8. */
} Batch;

/* The batch has no buffers yet. Batches round alike only if they have the same `by_dots`. */
Batch batch_of(const MxLoops *loops, size_t n_tokens, bool by_dots);

/* A panel costs the same however few of its lanes have tokens. Dot products cost by the token, but with a
 * row-major matrix they decode each weight once for several, so they suit more. */
static inline bool loops_prefer_dots(const MxLoops *loops, expertd_mx_layout layout, size_t n_tokens) {
    return n_tokens <= (layout == EXPERTD_MX_ROW_MAJOR ? loops->lanes * 3 / 4 : loops->lanes / 4);
}

void batch_load(const Workers *workers, const Batch *batch, const Input *input);
/* Multiplies by gate or by up. `results` is the batch's buffer of that name. */
void batch_project(const Workers *workers, const Batch *batch, const Matrix *matrix, float *results);
/* Computes the middle from gate and up. `like` is either of those matrices. */
void batch_activate(const Workers *workers, const Batch *batch, const Matrix *like,
                    expertd_mx_activation activation);
void batch_finish(const Workers *workers, const Batch *batch, const Matrix *down, const Output *output);

/* The room for a decoded matrix of these sides, whichever is the output's. */
static inline size_t hoisted_floats(size_t rows, size_t columns) {
    return align_up(rows, WIDEST_BLOCK) * align_up(columns, WIDEST_BLOCK);
}

/* Decodes the whole matrix into `to`, for batches that each run alone. */
void matrix_hoist(const Workers *workers, Matrix *matrix, float *to);
