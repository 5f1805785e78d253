/* The loop for weights that are floats. It has ggml's few vectors of sums for each of several outputs and
 * rows, so that a vector is loaded and widened once for all of those. */
#pragma once

#include "client/kernels/vector/vector.h"

#define MOST_SUMS 4
#define DOT_ROWS 3
/* A row has so many vectors of sums in all, which with those of the other rows fill the registers. */
#define ROW_SUMS (MOST_SUMS * VECTOR_ROWS)

INLINE int count_sums(Format format) {
    return format.type == BF16 && LANES == 16 ? 2 : MOST_SUMS;
}

/* One row is limited by memory, which delivers a single stream fastest. */
INLINE int count_outputs(Format format, int n_rows) {
    return n_rows == 1 ? 1 : ROW_SUMS / count_sums(format);
}

INLINE Floats load_weights(Format format, const uint8_t *from) {
    switch (format.type) {
    case F16:
        return from_float16((const uint16_t *)from);
    case BF16:
        return from_bfloat16((const uint16_t *)from);
    case F8_E4M3:
        return from_e4m3(from);
    default:
        return load_floats((const float *)from);
    }
}

/* `sums` has those of one output after another. */
INLINE void add_products(Format format, Chain chain, size_t n_inputs, const uint8_t *weights,
                         const void *const *inputs, int n_rows, bool prefetches,
                         Floats sums[DOT_ROWS][ROW_SUMS]) {
    int n_sums = count_sums(format), n_outputs = count_outputs(format, n_rows);
    size_t stride = n_inputs * format.size, width = chain == CHAIN_PAIRS ? 2 * LANES : LANES;
    const uint8_t *ahead = weights + n_outputs * stride + PREFETCH_DISTANCE;

    for (size_t step = 0; step < n_inputs; step += n_sums * width) {
        if (prefetches)
            prefetch_bytes(ahead + step * n_outputs * format.size, n_outputs * width * n_sums * format.size);
        UNROLLED_FOR (s, n_sums) {
            size_t at = step + s * width;
            Floats values[DOT_ROWS];

            UNROLLED_FOR (row, n_rows)
                values[row] =
                    load_floats((const float *)inputs[row] + (chain == CHAIN_PAIRS ? n_inputs + at / 2 : at));
            UNROLLED_FOR (output, n_outputs) {
                const uint8_t *from = weights + output * stride + at * format.size;
                Floats factors = load_weights(chain == CHAIN_PAIRS ? format_of(F32) : format, from);

                UNROLLED_FOR (row, n_rows) {
                    Floats *sum = &sums[row][output * n_sums + s];

                    *sum = chain == CHAIN_PAIRS ? dot_bfloat16(*sum, factors, values[row])
                                                : fused(factors, values[row], *sum);
                }
            }
        }
    }
}

/* Computes LANES outputs, whose sums then share one tree of additions. */
INLINE void multiply_dot_block(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job,
                               size_t first, uint32_t first_row, int n_rows) {
    int n_sums = count_sums(format), n_outputs = count_outputs(format, n_rows);
    bool is_in_order = format.type == F16 && plan->rounds_less;
    Floats dots[DOT_ROWS][2][LANES];

    for (int at = 0; at < LANES; at += n_outputs) {
        Floats sums[DOT_ROWS][ROW_SUMS] = {0};

        add_products(format, chain, plan->n_inputs,
                     job->weights + (first + at) * plan->n_inputs * format.size, job->inputs + first_row,
                     n_rows, !first_row, sums);
        UNROLLED_FOR (row, n_rows)
            UNROLLED_FOR (output, n_outputs) {
                const Floats *own = sums[row] + output * n_sums;

                dots[row][0][at + output] = n_sums == 2 ? own[0] : add_four(own, is_in_order);
                if (n_sums == 2)
                    dots[row][1][at + output] = own[1];
            }
    }
    for (int row = 0; row < n_rows; row++) {
        Floats results = add_across(dots[row][0], LANES, LANES == 8 && format.type != BF16 && !is_in_order);

        /* ggml adds BF16's sums to a zero, which turns -0 into 0. */
        if (format.type == BF16)
            results += 0.0F;
        if (n_sums == 2)
            results += add_across(dots[row][1], LANES, false);
        store_floats(job->outputs[first_row + row] + first, results);
    }
}
