/* Where a weight matrix keeps each element and scale. k is the summed index and n the output's.
 * A quad is four consecutive k of one n: Neuron's tiles hold a row of quads for each four k. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "client/mx/expertd-mx.h"
#include "client/mx/fp8.h"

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
