/* The loop for the chains of lanes, which ggml takes for few rows, and for any number if the type has no
 * super-blocks. A strip of outputs is unpacked in registers, while the next weights are prefetched. */
#pragma once

#include "client/kernels/matmul/unpack.h"

/* The number of registers bounds a strip's sums. */
#define STRIP_VECTORS 2
#define STRIP_OUTPUTS (STRIP_VECTORS * VECTOR_ROWS)
#define STRIP_INPUTS 4

/* The sums of a few outputs, for a few inputs. */
typedef struct {
    Floats main[STRIP_VECTORS][STRIP_INPUTS];
    Floats side[STRIP_VECTORS][STRIP_INPUTS]; /* of the mins, of the eighths, or of the odd blocks */
} Strip;

INLINE bool sums_odd_blocks_apart(Format format, Chain chain) {
    return format.type == MXFP4 || (format.type == IQ4_NL && chain == CHAIN_LANES);
}

INLINE Rows strip_rows(const uint8_t *block, size_t stride, int vector) {
    return (Rows){block + (size_t)vector * VECTOR_ROWS * stride, stride};
}

/* Lane i of a half gets the sum of its lanes i and i ^ distance. */
INLINE Floats fold_floats(Floats values, int distance) {
    return values + (Floats)shuffle_lanes((Ints)values, (Ints){EACH_ROW(0, 1, 2, 3, 4, 5, 6, 7)} ^ distance);
}

INLINE Floats sum_of_row(Floats values) {
    return fold_floats(fold_floats(fold_floats(values, 4), 2), 1);
}

INLINE Ints sum_of_half(Ints values) {
    values += (Ints)pick_words((Words)values, (Words){EACH_HALF(4, 5, 6, 7, 0, 1, 2, 3)});
    return values + (Ints)pick_words((Words)values, (Words){EACH_HALF(2, 3, 0, 1, 6, 7, 4, 5)});
}

/* Adds a super-block's terms to the float sums, in ggml's order. */
INLINE void add_terms(Format format, Chain chain, const Header *header, Rows rows,
                      const InputSuperBlock *input, Ints sums, Ints eighths, Floats *main, Floats *side) {
    Words input_sums =
        (Words)(format.group == BLOCK ? repeat_half(input->sums32) : repeat_row(input->sums16));
    Floats d = unpack_d(format, rows) * input->d;

    if (format.has_mins || format.type == IQ1_S) {
        Floats dmin = format.has_mins ? -(load_float16(rows, format.d_at + 2) * input->d) : d;
        Ints mins = dot_words((Ints){0}, header->mins, input_sums);

        if (format.type == Q2_K)
            *main = fused(dmin, to_floats(mins), *main);
        else if (format.type == Q4_K)
            *side = fused(dmin, to_floats(mins), *side);
        else
            *side = multiply_add(dmin, to_floats(sum_of_half(mins)), *side, chain == CHAIN_LANES);
    }
    if (format.type == IQ1_M)
        *side = fused(d, to_floats(eighths), *side);
    if (format.type == Q6_K && chain == CHAIN_LANES)
        sums = dot_words(sums, header->scales * (int16_t)-format.bias, input_sums);
    *main = fused(d, to_floats(sums), *main);
}

INLINE void strip_add_super_block(Strip *strip, Format format, Chain chain, const uint8_t *weights,
                                  size_t stride, const Codebook *codebook, const void *const *inputs,
                                  int n_rows, size_t at) {
    /* A single input takes the signs as cheaply as the weights would, which then need no bias. */
    bool signs_input = has_signs(format) && n_rows == 1;
    bool has_lane_bias = format.type == Q6_K ? chain == CHAIN_LANES_SIGNED : format.bias && !signs_input;
    Header headers[STRIP_VECTORS];
    Ints sums[STRIP_VECTORS][STRIP_INPUTS] = {0}, eighths[STRIP_VECTORS][STRIP_INPUTS] = {0};

    UNROLLED_FOR (v, STRIP_VECTORS)
        unpack_header(format, &headers[v], strip_rows(weights, stride, v), codebook);
    UNROLLED_FOR (block, BLOCKS_PER_SUPER)
        UNROLLED_FOR (v, STRIP_VECTORS) {
            Rows rows = strip_rows(weights, stride, v);
            Bytes quants = signs_input ? look_up_block(format, &headers[v].entries, block, codebook)
                                       : unpack_quants(format, &headers[v], rows, block, codebook);
            Words scales = block_scales(format, &headers[v], block);

            UNROLLED_FOR (i, n_rows) {
                Bytes input = repeat_row(((const InputSuperBlock *)inputs[i])[at].quants + block * BLOCK);
                if (signs_input)
                    input = apply_signs(&headers[v], block, input);

                Words pairs = format.is_signed ? dot2_signed(quants, input) : dot2(quants, input);
                if (has_lane_bias)
                    pairs -= dot2(splat_byte((uint8_t)format.bias), input);
                sums[v][i] = dot_words(sums[v][i], pairs, scales);
                if (format.type == IQ1_M)
                    eighths[v][i] = dot_words(
                        eighths[v][i], dot2(unpack_eighths(rows, block), input) - dot2(splat_byte(1), input),
                        scales);
            }
        }
    UNROLLED_FOR (v, STRIP_VECTORS)
        UNROLLED_FOR (i, n_rows)
            add_terms(format, chain, &headers[v], strip_rows(weights, stride, v),
                      (const InputSuperBlock *)inputs[i] + at, sums[v][i], eighths[v][i], &strip->main[v][i],
                      &strip->side[v][i]);
}

/* `weights` has two blocks, and this takes the first or the second. */
INLINE void strip_add_block(Strip *strip, Format format, Chain chain, const uint8_t *weights, size_t stride,
                            int block, const void *const *inputs, int n_rows, size_t at, size_t n_blocks) {
    bool is_apart = block && sums_odd_blocks_apart(format, chain);

    weights += format.is_double ? 0 : block * format.size;
    UNROLLED_FOR (v, STRIP_VECTORS) {
        Bytes quants = unpack_plain_quants(format, strip_rows(weights, stride, v), block);
        Floats d = unpack_plain_d(format, strip_rows(weights, stride, v), block);

        UNROLLED_FOR (i, n_rows) {
            const InputBlock *blocks = inputs[i];
            const BlockFactors *factors = (const BlockFactors *)(blocks + n_blocks) + at;
            Floats *total = is_apart ? &strip->side[v][i] : &strip->main[v][i];
            Bytes input = repeat_row(blocks[at].quants);
            Ints sums = (Ints)repeat_row(blocks[at].offsets);

            if (format.is_signed && !HAS_DOT4)
                sums = dot_words((Ints){0}, dot2_signed(quants, input), (Words){0} + 1);
            else
                sums = dot4(sums, format.is_signed ? quants ^ SIGN_BIAS : quants, input);
            *total = fused(d * factors->d, to_floats(sums), *total);
            if (format.has_mins)
                strip->side[v][i] = fused(load_float16(strip_rows(weights, stride, v), 2),
                                          splat(factors->sum), strip->side[v][i]);
        }
    }
}

/* Q2_0's pairs of blocks go to two sums in turn. Which is which makes no difference at the end. */
INLINE void swap_sums(Strip *strip, int n_rows) {
    UNROLLED_FOR (v, STRIP_VECTORS)
        UNROLLED_FOR (i, n_rows) {
            Floats main = strip->main[v][i];

            strip->main[v][i] = strip->side[v][i];
            strip->side[v][i] = main;
        }
}

/* Each row's result is in its first lane. */
INLINE Floats add_up(Format format, Chain chain, Floats main, Floats side) {
    Floats sum = sum_of_row(format.type == Q2_0 || sums_odd_blocks_apart(format, chain) ? main + side : main);

    switch (format.type) {
    case Q4_K:
        return sum + fold_floats(fold_floats(side, 2), 1);
    case Q4_1:
    case Q5_1:
    case Q5_K:
        return sum + side;
    case IQ1_M:
        return sum + format.unit * sum_of_row(side);
    case IQ1_S:
        return multiply_add(splat(format.unit), side, sum, chain == CHAIN_LANES);
    default:
        return format.unit != 0 ? sum * format.unit : sum;
    }
}

INLINE void multiply_strip(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job,
                           size_t output, uint32_t row, int n_rows) {
    size_t n_blocks = plan->n_inputs / format_input_block(format), step = format.group ? 1 : 2;
    size_t stride = format_row_size(format, plan->n_inputs);
    size_t step_size = format_row_size(format, step * format_input_block(format));
    const uint8_t *weights = job->weights + output * stride;
    const uint8_t *ahead = weights + STRIP_OUTPUTS * stride + PREFETCH_DISTANCE;
    const void *const *inputs = job->inputs + row;
    Strip strip = {0};

    for (size_t at = 0; at < n_blocks; at += step, weights += step_size, ahead += STRIP_OUTPUTS * step_size) {
        prefetch_bytes(ahead, STRIP_OUTPUTS * step_size);
        if (format.group) {
            strip_add_super_block(&strip, format, chain, weights, stride, plan->codebook, inputs, n_rows, at);
            continue;
        }
        UNROLLED_FOR (block, 2)
            strip_add_block(&strip, format, chain, weights, stride, block, inputs, n_rows, at + block,
                            n_blocks);
        if (format.type == Q2_0)
            swap_sums(&strip, n_rows);
    }
    UNROLLED_FOR (v, STRIP_VECTORS)
        UNROLLED_FOR (i, n_rows) {
            Floats results = add_up(format, chain, strip.main[v][i], strip.side[v][i]);

            UNROLLED_FOR (k, VECTOR_ROWS)
                job->outputs[row + i][output + v * VECTOR_ROWS + k] = results[k * ROW_LANES];
        }
}
