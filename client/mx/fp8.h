/* The FP8 formats: E4M3 elements, E8M0 scales, and where a packed input or a matrix keeps each of them. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "client/mx/expertd-mx.h"

#define MX_BLOCK 32     /* So many elements share a scale in MXFP8, */
#define SCALE_BLOCK 128 /* and a square of this side does in a checkpoint. */
#define NEURON_TILE 512

/* These limits are far above real sizes, and low enough that no product of them overflows. */
#define LARGEST_DIMENSION ((size_t)1 << 20)
#define MOST_TOKENS ((size_t)1 << 24)

static inline bool is_dimension(size_t size, size_t unit) {
    return size && size % unit == 0 && size <= LARGEST_DIMENSION;
}

/* By byte. fp8_init() fills them. */
extern float fp8_elements[256], fp8_scales[256];
void fp8_init(void);

/* Returns the block's scale. Its largest element lands in [128, 256]. */
uint8_t fp8_quantise_block(const float values[MX_BLOCK], uint8_t ret[MX_BLOCK]);

/* Where a packed row of `hidden` elements keeps the scale of element `h`. */
static inline size_t packed_scale_offset(size_t hidden, size_t h) {
    return hidden + 128 * (h / 2048) + 32 * (h % 512 / 128) + 4 * (h / 512 % 4) + h % 128 / 32;
}

/* In a matrix, k is the summed index and n the output's.
 * A quad is four consecutive k of one n: Neuron's tiles hold a row of quads for each four k. */
#define QUAD 4

typedef struct {
    const uint8_t *elements, *scales;
    expertd_mx_layout layout;
    size_t n_inputs, n_outputs;
    bool shuffled;        /* Neuron's gate and up: n is a column, not the index i itself */
    const float *hoisted; /* decoded beforehand, block after block; or NULL */
} Matrix;

static inline const uint8_t *matrix_element(const Matrix *m, size_t k, size_t n) {
    if (m->layout == EXPERTD_MX_ROW_MAJOR)
        return m->elements + n * m->n_inputs + k;
    return m->elements +
           QUAD *
               ((k % NEURON_TILE / QUAD * (m->n_inputs / NEURON_TILE) + k / NEURON_TILE) * m->n_outputs + n) +
           k % QUAD;
}

static inline size_t shuffled_column(size_t i) {
    return i - i % NEURON_TILE + 128 * (i % 4) + i % NEURON_TILE / 4;
}

/* Returns the address of a native scale. The scales of the following n come right after it. */
static inline const uint8_t *matrix_native_scales(const Matrix *m, size_t k, size_t n) {
    return m->scales +
           (k % NEURON_TILE / MX_BLOCK * (m->n_inputs / NEURON_TILE) + k / NEURON_TILE) * m->n_outputs + n;
}

/* Returns a scale of the other layouts. It holds for an aligned run of 32 n. */
static inline float matrix_block_scale(const Matrix *m, size_t k, size_t n) {
    size_t block = m->shuffled ? n / NEURON_TILE * 4 + n % 128 / 32 : n / SCALE_BLOCK;
    float scale;

    if (m->layout == EXPERTD_MX_COMPACT)
        return fp8_scales[m->scales[k / SCALE_BLOCK * (m->n_outputs / SCALE_BLOCK) + block]];
    memcpy(&scale, m->scales + (block * (m->n_inputs / SCALE_BLOCK) + k / SCALE_BLOCK) * sizeof(float),
           sizeof(float));
    return scale;
}
