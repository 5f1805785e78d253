/* The body of an MxLoops. Its file has defined LANES, STEP (the outputs that one step of multiply() keeps
 * in registers), NAME, widen_bytes(), repeat_quad(), and expand(), which gives two vectors of elements
 * divided by 256.
 *
 * A decoded block is [n / STEP][k / QUAD][STEP][QUAD], so that a step reads it in order. */
#pragma once

#include "base/macros.h"
#include "client/mx/loops.h"

#define PAIR (2 * LANES)
#define EXPANDED 256.0F
#define DOT_ROWS 4
/* Only AVX-512 has the registers for more than two. */
#define DOT_TOKENS (LANES == 16 ? 4 : 2)

INLINE void load_pair(const Input *input, const uint8_t *row, size_t h, FloatVector pair[2]) {
    if (!input->is_float)
        expand(row + h, pair);
    for (size_t half = 0; half < 2; half++)
        pair[half] = input->is_float
                         ? load_floats(row + (h + half * LANES) * sizeof(float))
                         : pair[half] * EXPANDED * fp8_scales[row[packed_scale_offset(input->hidden, h)]];
}

static void load(const Input *input, TokenPanel panel, size_t k, size_t count, float *values) {
    for (size_t lane = 0; lane < panel.width; lane += LANES) {
        const uint8_t *rows[LANES] = {0};

        for (size_t i = 0, t = panel.first + lane; i < LANES && lane + i < panel.n_tokens; i++, t++)
            rows[i] = input->rows + (input->tokens ? input->tokens[t] : t) * input->row_bytes;
        for (size_t h = k; h < k + count; h += PAIR) {
            FloatVector halves[2][LANES];

            UNROLLED
            for (size_t i = 0; i < LANES; i++) {
                FloatVector pair[2] = {0};

                if (rows[i])
                    load_pair(input, rows[i], h, pair);
                halves[0][i] = pair[0];
                halves[1][i] = pair[1];
            }
            for (size_t half = 0; half < 2; half++) {
                float *to = values + (h + half * LANES) * panel.width + lane;

                if (panel.width > 1)
                    transpose(halves[half]);
                for (size_t i = 0; i < (panel.width > 1 ? LANES : 1); i++)
                    store_floats(to + i * panel.width, halves[half][i]);
            }
        }
    }
}

/* A byte is a float's exponent, but the top bit of the fraction makes 0 into 2^-127 and 255 into NaN. */
INLINE FloatVector scales_from(const uint8_t *bytes) {
    BitsVector exponents = widen_bytes(bytes);

    return (FloatVector)(exponents << 23 | ((BitsVector)(exponents - 1 > 253) & 1 << 22));
}

/* A scale for each element of a row of quads. */
static void spread_scales(const Matrix *matrix, size_t k, size_t n, size_t count, float *scales) {
    if (matrix->layout == EXPERTD_MX_NATIVE) {
        const uint8_t *bytes = matrix_native_scales(matrix, k, n);

        for (size_t i = 0; i < count; i += LANES, scales += QUAD * LANES) {
            FloatVector once = scales_from(bytes + i), low = ZIP(once, once, 0),
                        high = ZIP(once, once, LANES / 2);

            store_floats(scales, ZIP(low, low, 0));
            store_floats(scales + LANES, ZIP(low, low, LANES / 2));
            store_floats(scales + 2 * LANES, ZIP(high, high, 0));
            store_floats(scales + 3 * LANES, ZIP(high, high, LANES / 2));
        }
        return;
    }
    for (size_t i = 0; i < count; i += MX_BLOCK) {
        float scale = matrix_block_scale(matrix, k, n + i);

        for (size_t j = 0; j < MX_BLOCK * QUAD; j += LANES)
            store_floats(scales + i * QUAD + j, scale - (FloatVector){0});
    }
}

INLINE void decode_quads(const uint8_t *quads, const float *scales, size_t count, float *block) {
    for (size_t i = 0; i < count * QUAD; i += PAIR) {
        FloatVector pair[2];

        expand(quads + i, pair);
        UNROLLED
        for (size_t at = i; at < i + PAIR; at += LANES)
            store_floats(block + at / (STEP * QUAD) * STEP * BLOCK_DEPTH + at % (STEP * QUAD),
                         pair[at > i] * EXPANDED * load_floats(scales + at));
    }
}

/* Rows become quads by a transposition of four bytes at a time. */
static void decode_rows(const Matrix *matrix, size_t k, size_t n, size_t count, const float *scales,
                        float *block) {
    for (size_t i = 0; i < count; i += LANES)
        for (size_t depth = 0; depth < BLOCK_DEPTH; depth += LANES * QUAD) {
            const uint8_t *first = matrix_element(matrix, k + depth, n + i);
            FloatVector quads[LANES];

            UNROLLED
            for (size_t row = 0; row < LANES; row++)
                quads[row] = load_floats(first + row * matrix->n_inputs);
            transpose(quads);
            for (size_t q = 0; q < LANES; q++)
                decode_quads((const uint8_t *)&quads[q], scales + i * QUAD, LANES,
                             block + i * BLOCK_DEPTH + (depth + q * QUAD) * STEP);
        }
}

static void decode(const Matrix *matrix, size_t k, size_t n, size_t count, float *block) {
    _Alignas(CACHE_LINE) float scales[WIDEST_BLOCK * QUAD];

    spread_scales(matrix, k, n, count, scales);
    if (matrix->layout == EXPERTD_MX_ROW_MAJOR) {
        decode_rows(matrix, k, n, count, scales, block);
        return;
    }
    for (size_t depth = 0; depth < BLOCK_DEPTH; depth += QUAD) {
        if (matrix->layout == EXPERTD_MX_NATIVE && depth && depth % MX_BLOCK == 0)
            spread_scales(matrix, k + depth, n, count, scales);
        decode_quads(matrix_element(matrix, k + depth, n), scales, count, block + depth * STEP);
    }
}

INLINE void prefetch_next(PrefetchCursor *ahead) {
    for (size_t i = 0; i < ahead->lines_per_turn && ahead->n_rows; i++) {
        __builtin_prefetch(ahead->row + ahead->at, 0, 2);
        ahead->at += CACHE_LINE;
        if (ahead->at >= ahead->row_bytes && --ahead->n_rows) {
            ahead->row += ahead->stride;
            ahead->at = 0;
        }
    }
}

INLINE void multiply_step(const float *weights, const float *inputs, size_t n_vectors, float *results,
                          bool add, PrefetchCursor ahead[2]) {
    FloatVector sums[STEP][PANEL_VECTORS] = {0};

    for (size_t quad = 0; quad < BLOCK_DEPTH / QUAD; quad++, weights += STEP * QUAD) {
        if (quad % (BLOCK_DEPTH / QUAD / AHEAD_TURNS) == 0) {
            prefetch_next(&ahead[0]);
            prefetch_next(&ahead[1]);
        }
        if (quad < STEP * n_vectors * LANES * sizeof(float) / CACHE_LINE)
            __builtin_prefetch(results + quad * CACHE_LINE / sizeof(float), 1);
        UNROLLED
        for (size_t k = 0; k < QUAD; k++, inputs += n_vectors * LANES) {
            FloatVector x[PANEL_VECTORS];

            UNROLLED
            for (size_t v = 0; v < n_vectors; v++)
                x[v] = load_floats(inputs + v * LANES);
            UNROLLED
            for (size_t n = 0; n < STEP; n++) {
                UNROLLED
                for (size_t v = 0; v < n_vectors; v++)
                    sums[n][v] += x[v] * weights[n * QUAD + k];
            }
        }
    }
    UNROLLED
    for (size_t n = 0; n < STEP; n++) {
        UNROLLED
        for (size_t v = 0; v < n_vectors; v++, results += LANES)
            store_floats(results, add ? load_floats(results) + sums[n][v] : sums[n][v]);
    }
}

static void multiply(const float *block, size_t count, const float *inputs, size_t width, float *results,
                     bool add, PrefetchCursor ahead[2]) {
    /* Each case has its own loop, with every sum in a register. */
    for (size_t n = 0; n < count; n += STEP, block += STEP * BLOCK_DEPTH, results += STEP * width)
        if (width == 3 * LANES)
            multiply_step(block, inputs, 3, results, add, ahead);
        else if (width == 2 * LANES)
            multiply_step(block, inputs, 2, results, add, ahead);
        else
            multiply_step(block, inputs, 1, results, add, ahead);
}

INLINE float sum_lanes(FloatVector values) {
    float sum = 0;

    for (size_t lane = 0; lane < LANES; lane++)
        sum += values[lane];
    return sum;
}

/* `n_tokens` is a constant, so that the sums stay in registers. No token's sums depend on it. */
INLINE void dot_row_tile(const Matrix *matrix, size_t n, size_t n_tokens, Dots dots) {
    const uint8_t *rows = matrix_element(matrix, 0, n);
    size_t depth = matrix->n_inputs;
    FloatVector totals[DOT_ROWS][DOT_TOKENS] = {0};

    for (size_t k = 0; k < depth; k += SCALE_BLOCK) {
        float scale = matrix_block_scale(matrix, k, n);
        FloatVector sums[DOT_ROWS][DOT_TOKENS] = {0}, pair[2];

        UNROLLED
        for (size_t i = k; i < k + SCALE_BLOCK; i += PAIR) {
            UNROLLED
            for (size_t row = 0; row < DOT_ROWS; row++) {
                if ((i - k) % CACHE_LINE == 0)
                    __builtin_prefetch(rows + (row + DOT_ROWS) * depth + i, 0, 2);
                expand(rows + row * depth + i, pair);
                UNROLLED
                for (size_t t = 0; t < n_tokens; t++) {
                    sums[row][t] += pair[0] * load_floats(dots.inputs + t * depth + i);
                    sums[row][t] += pair[1] * load_floats(dots.inputs + t * depth + i + LANES);
                }
            }
        }
        UNROLLED
        for (size_t i = 0; i < DOT_ROWS * n_tokens; i++)
            totals[i / n_tokens][i % n_tokens] += sums[i / n_tokens][i % n_tokens] * scale;
    }
    for (size_t t = 0; t < n_tokens; t++)
        for (size_t row = 0; row < DOT_ROWS; row++)
            dots.results[t * dots.stride + row] = sum_lanes(totals[row][t]) * EXPANDED;
}

/* All tokens pass a few rows while those are in the cache. */
static void dot_rows(const Matrix *matrix, size_t n, size_t count, Dots dots) {
    for (size_t i = 0; i < count; i += DOT_ROWS)
        for (size_t t = 0; t < dots.n_tokens; t += DOT_TOKENS) {
            Dots some = {MIN(dots.n_tokens - t, DOT_TOKENS), dots.inputs + t * matrix->n_inputs,
                         dots.results + t * dots.stride + i, dots.stride};

            if (some.n_tokens == 1)
                dot_row_tile(matrix, n + i, 1, some);
            else if (some.n_tokens == 2)
                dot_row_tile(matrix, n + i, 2, some);
            else if (some.n_tokens < DOT_TOKENS)
                dot_row_tile(matrix, n + i, DOT_TOKENS - 1, some);
            else
                dot_row_tile(matrix, n + i, DOT_TOKENS, some);
        }
}

static float dot_plain(const void *weights, expertd_mx_type type, size_t first, const float *inputs,
                       size_t depth) {
    FloatVector sums[4] = {0};

    for (size_t k = 0; k < depth; k += 4 * LANES) {
        UNROLLED
        for (size_t i = 0; i < 4; i++)
            sums[i] += load_as(weights, first + k + i * LANES, type) * load_floats(inputs + k + i * LANES);
    }
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

/* Adds one block of 32 k to `totals`, which has a sum for each element of a row of quads. */
static void dot_quads(const Matrix *matrix, size_t k, size_t n, size_t count, const float *inputs,
                      float *totals) {
    _Alignas(CACHE_LINE) float scales[WIDEST_BLOCK * QUAD];
    const uint8_t *first = matrix_element(matrix, k, n);
    size_t next_k = k + NEURON_TILE < matrix->n_inputs ? k + NEURON_TILE : (k + MX_BLOCK) % NEURON_TILE;
    const uint8_t *next = matrix_element(matrix, next_k, n);
    size_t stride = (size_t)(matrix_element(matrix, k + QUAD, n) - first);
    FloatVector x[MX_BLOCK / QUAD], pair[2];

    spread_scales(matrix, k, n, count, scales);
    for (size_t line = 0; matrix->layout == EXPERTD_MX_NATIVE && line < count; line += CACHE_LINE)
        __builtin_prefetch(matrix_native_scales(matrix, next_k, n + line));
    UNROLLED
    for (size_t quad = 0; quad < MX_BLOCK / QUAD; quad++)
        x[quad] = repeat_quad(inputs + k + quad * QUAD);
    for (size_t i = 0; i < count * QUAD; i += PAIR) {
        FloatVector sums[2] = {0};

        UNROLLED
        for (size_t quad = 0; quad < MX_BLOCK / QUAD; quad++) {
            if (i % CACHE_LINE == 0)
                __builtin_prefetch(next + quad * stride + i, 0, 2);
            expand(first + quad * stride + i, pair);
            sums[0] += pair[0] * x[quad];
            sums[1] += pair[1] * x[quad];
        }
        UNROLLED
        for (size_t at = i; at < i + PAIR; at += LANES)
            store_floats(totals + at, load_floats(totals + at) + sums[at > i] * load_floats(scales + at));
    }
}

static void dot_tiles(const Matrix *matrix, size_t n, size_t count, const float *inputs, float *results) {
    _Alignas(CACHE_LINE) float totals[WIDEST_DOT * QUAD];

    memset(totals, 0, count * QUAD * sizeof(float));
    /* The loops run in the order in which the weights lie in memory. */
    for (size_t within = 0; within < NEURON_TILE; within += MX_BLOCK)
        for (size_t k = within; k < matrix->n_inputs; k += NEURON_TILE)
            for (size_t i = 0; i < count; i += WIDEST_BLOCK)
                dot_quads(matrix, k, n + i, MIN(count, WIDEST_BLOCK), inputs, totals + i * QUAD);
    for (const float *quad = totals; quad < totals + count * QUAD; quad += QUAD)
        *results++ = (quad[0] + quad[1] + quad[2] + quad[3]) * EXPANDED;
}

static void dot(const Matrix *matrix, size_t n, size_t count, Dots dots) {
    if (matrix->layout == EXPERTD_MX_ROW_MAJOR) {
        dot_rows(matrix, n, count, dots);
        return;
    }
    for (size_t t = 0; t < dots.n_tokens; t++)
        dot_tiles(matrix, n, count, dots.inputs + t * matrix->n_inputs, dots.results + t * dots.stride);
}

INLINE void store_vector(const Output *output, size_t token, size_t n, FloatVector values) {
    size_t index = (output->places ? output->places[token] : token) * output->hidden + n;

    if (output->factors)
        values *= output->factors[token];
    if (output->addend && output->type != EXPERTD_MX_F32)
        values = widen(narrow(values, output->type), output->type);
    if (output->addend)
        values += load_as(output->addend, index, output->addend_type);
    store_as(output->rows, index, output->type, values);
}

static void store(const Output *output, TokenPanel panel, size_t n, size_t count, const float *results) {
    for (size_t lane = 0; lane < panel.width; lane += LANES)
        for (size_t i = 0; i < count; i += LANES) {
            FloatVector rows[LANES] = {0};

            for (size_t row = 0; row < (panel.width > 1 ? LANES : 1); row++)
                rows[row] = load_floats(results + (i + row) * panel.width + lane);
            if (panel.width > 1)
                transpose(rows);
            for (size_t t = 0; t < LANES && lane + t < panel.n_tokens; t++)
                store_vector(output, panel.first + lane + t, n + i, rows[t]);
        }
}

const MxLoops NAME = {LANES, STEP, load, decode, multiply, dot, dot_plain, store};
