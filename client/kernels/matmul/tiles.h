/* The loop for the chains of tiles, which a recent ggml takes from 8 rows on. One super-block of a few
 * outputs is unpacked and transposed into panels, which have an output in each lane. They stay in the
 * first cache while all the inputs go past. */
#pragma once

#include "client/kernels/matmul/unpack.h"

/* The number of registers bounds the sums of these panels and inputs. */
#define TILE_PANELS 2
#define TILE_OUTPUTS (TILE_PANELS * LANES)
#define TILE_INPUTS 4
/* The sums of so many inputs fit in the first cache beside the panels. */
#define TILE_ROWS 128
#define QUADS (SUPER_BLOCK / 4)

typedef struct {
    Ints quads[QUADS];                        /* four quants of each output */
    Ints scales[SUPER_BLOCK / 16];            /* Without HAS_DOT4, a lane has its scale in both words. */
    Ints mins[ROW_LANES], offsets[ROW_LANES]; /* Both have two groups in a lane. Offsets cancel the bias. */
    Floats d, dmin;
} WeightPanel;

/* Some quants still fit in a byte when they are multiplied by their scales, which saves doing so for each
 * input. */
INLINE bool folds_scales(Format format) {
    return HAS_DOT4 && (format.type == Q2_K || format.type == Q3_K || format.type == IQ1_S);
}

/* The products of Q3_K's quants and scales are -124 to 128. */
#define Q3_K_FOLDED_BIAS 127

/* Sums that fit in the low word of a lane are scaled and added by one instruction in place of three. */
INLINE bool centres_sums(Format format) {
    return HAS_DOT4 && format.type == Q4_K;
}

INLINE bool has_offsets(Format format) {
    return format.bias || centres_sums(format) || (format.is_signed && HAS_DOT4);
}

/* Returns how many quads can be summed before they must be scaled. Without HAS_DOT4, sums have 16 bits. */
INLINE int run_length(Format format) {
    int most = format.is_signed     ? 127
               : is_ternary(format) ? 8 * format.most + 2 * (format.type == IQ1_M)
                                    : format.most;
    int fitting = most <= 16 ? 8 : most <= 32 ? 4 : most <= 64 ? 2 : 1;

    return fitting > format.group / 4 || HAS_DOT4 ? format.group / 4 : fitting;
}

INLINE Bytes panel_quants(Format format, const Header *header, Rows rows, Bytes quants, int block) {
    UnsignedWords pairs = (UnsignedWords)quants << (is_ternary(format) ? 3 : 0);

    if (format.type == IQ1_M)
        return (Bytes)pairs + unpack_eighths(rows, block);
    if (format.is_signed && HAS_DOT4)
        return quants ^ SIGN_BIAS;
    if (!folds_scales(format))
        return (Bytes)pairs;

    /* A word is linear in its bytes, so carries between them cancel if both results fit. */
    UnsignedWords scales = (UnsignedWords)block_scales(format, header, block);
    if (format.type == Q3_K)
        return (Bytes)((pairs - (uint16_t)(format.bias * 0x0101)) * scales + Q3_K_FOLDED_BIAS * 0x0101);
    return (Bytes)(pairs * scales);
}

INLINE Words panel_offsets(Format format, const Header *header) {
    if (format.type == IQ1_S)
        return header->mins - header->scales * 8;
    if (format.type == IQ1_M)
        return header->scales * -9;
    if (format.type == Q3_K && folds_scales(format))
        return (Words){0} - Q3_K_FOLDED_BIAS;
    if (centres_sums(format))
        return header->scales * Q4_K_CENTRE;
    return header->scales * (int16_t)(format.is_signed ? -SIGN_BIAS : -format.bias);
}

static void transpose_blocks(Ints quads[QUADS]) {
    for (int block = 0; block < BLOCKS_PER_SUPER; block++)
        transpose(quads + block * ROW_LANES);
}

INLINE Floats gather_d(Format format, const uint8_t *first, size_t stride) {
    uint16_t values[LANES];

    UNROLLED_FOR (i, LANES)
        values[i] = format_get_d(format, first + i * stride);
    return from_float16(values);
}

INLINE void panel_fill(WeightPanel *panel, Format format, const uint8_t *weights, size_t stride,
                       const Codebook *codebook) {
    Ints scales[ROW_LANES];

    for (int i = 0; i < ROW_LANES; i++) {
        Rows rows = {weights + i * stride, ROW_LANES * stride};
        Header header;

        unpack_header(format, &header, rows, codebook);
        UNROLLED_FOR (block, BLOCKS_PER_SUPER)
            panel->quads[block * ROW_LANES + i] = (Ints)panel_quants(
                format, &header, rows, unpack_quants(format, &header, rows, block, codebook), block);
        scales[i] = (Ints)header.scales;
        if (format.has_mins)
            panel->mins[i] = (Ints)header.mins;
        if (has_offsets(format))
            panel->offsets[i] = (Ints)panel_offsets(format, &header);
    }
    panel->d = gather_d(format, weights, stride) * (format.unit != 0 ? format.unit : 1);
    transpose_blocks(panel->quads);
    if (format.has_mins) {
        panel->dmin = gather_d(format, weights + 2, stride);
        transpose(panel->mins);
    }
    if (has_offsets(format))
        transpose(panel->offsets);
    if (folds_scales(format))
        return;
    transpose(scales);
    UNROLLED_FOR (group, SUPER_BLOCK / format.group) {
        const Words first_words = {EACH_HALF(0, 0, 2, 2, 4, 4, 6, 6)};
        Ints twice = (Ints)pick_words((Words)scales[group / 2], first_words + (int16_t)(group % 2));

        panel->scales[group] = HAS_DOT4 ? twice >> 16 : twice;
    }
}

/* Adds the products of a run of quads to `sums`. Without HAS_DOT4 they start at 0, and each word is a sum. */
INLINE void add_run(Format format, const WeightPanel *panels, const InputSuperBlock *const *inputs,
                    int n_rows, size_t first, Ints sums[TILE_INPUTS][TILE_PANELS]) {
    UNROLLED_FOR (k, run_length(format))
        UNROLLED_FOR (i, n_rows) {
            Bytes input = (Bytes)splat_lane(inputs[i]->quants + 4 * first + 4 * k);

            UNROLLED_FOR (p, TILE_PANELS) {
                Bytes quants = (Bytes)(panels[p].quads + first)[k];

                if (HAS_DOT4) {
                    sums[i][p] = dot4(sums[i][p], quants, input);
                    continue;
                }

                Words pairs = format.is_signed ? dot2_signed(quants, input) : dot2(quants, input);
                sums[i][p] = k ? add_words(sums[i][p], pairs) : (Ints)pairs;
            }
        }
}

/* With folded scales, `partial` began at `sums`. */
INLINE Ints add_scaled(Format format, Ints sums, Ints partial, const Ints *scales) {
    if (folds_scales(format))
        return partial;
    if (HAS_DOT4 && !centres_sums(format))
        return sums + partial * *scales;
    return dot_words(sums, (Words)partial, (Words)*scales);
}

/* A centred sum ignores its high word, which its scale's high word, 0, cancels. */
INLINE Ints start_run(Format format, Ints sums, const InputSuperBlock *input, size_t group) {
    if (centres_sums(format))
        return splat_lane(input->centres + group);
    return folds_scales(format) ? sums : (Ints){0};
}

/* Adds the product of each group's factor and the sum of its inputs. */
INLINE Ints add_group_sums(Format format, Ints sums, const Ints *factors, const InputSuperBlock *input) {
    const int16_t *input_sums = format.group == BLOCK ? input->sums32 : input->sums16;

    UNROLLED_FOR (pair, SUPER_BLOCK / format.group / 2)
        sums = dot_words(sums, (Words)factors[pair], (Words)splat_lane(input_sums + 2 * pair));
    return sums;
}

/* The weights that the next panels are made of. They are fetched a few lines at a time, beside the
 * arithmetic. */
typedef struct {
    const uint8_t *next, *end;
} Upcoming;

INLINE void tile_add(Format format, Chain chain, const WeightPanel *panels, const void *const *rows,
                     int n_rows, size_t at, Floats (*totals)[TILE_PANELS], Upcoming *upcoming) {
    const InputSuperBlock *inputs[TILE_INPUTS];
    Ints sums[TILE_INPUTS][TILE_PANELS] = {0};

    UNROLLED_FOR (i, n_rows)
        inputs[i] = (const InputSuperBlock *)rows[i] + at;
    _Pragma("GCC unroll 1") for (size_t group = 0; group < SUPER_BLOCK / (size_t)format.group; group++) {
        if (upcoming->next < upcoming->end)
            UNROLLED_FOR (line, VECTOR_ROWS * format.group / 16) {
                __builtin_prefetch(upcoming->next, 0, 2);
                upcoming->next += CACHE_LINE;
            }
        UNROLLED_FOR (run, format.group / 4 / run_length(format)) {
            Ints partial[TILE_INPUTS][TILE_PANELS];

            UNROLLED_FOR (i, n_rows)
                UNROLLED_FOR (p, TILE_PANELS)
                    partial[i][p] = start_run(format, sums[i][p], inputs[i], group);
            add_run(format, panels, inputs, n_rows, group * (format.group / 4) + run * run_length(format),
                    partial);
            UNROLLED_FOR (i, n_rows)
                UNROLLED_FOR (p, TILE_PANELS)
                    sums[i][p] = add_scaled(format, sums[i][p], partial[i][p], &panels[p].scales[group]);
        }
    }
    UNROLLED_FOR (i, n_rows)
        UNROLLED_FOR (p, TILE_PANELS) {
            const WeightPanel *panel = &panels[p];
            Ints sum = has_offsets(format) ? add_group_sums(format, sums[i][p], panel->offsets, inputs[i])
                                           : sums[i][p];
            Floats term = to_floats(sum) * panel->d;

            if (format.has_mins)
                term = fused(-panel->dmin,
                             to_floats(add_group_sums(format, (Ints){0}, panel->mins, inputs[i])), term);
            totals[i][p] = multiply_add(term, splat(inputs[i]->d), totals[i][p], chain == CHAIN_TILE);
        }
}

INLINE void multiply_tile(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job,
                          size_t output, uint32_t first_row, uint32_t n_rows) {
    size_t n_blocks = plan->n_inputs / SUPER_BLOCK, stride = n_blocks * format.size;
    const uint8_t *weights = job->weights + output * stride;
    const void *const *inputs = job->inputs + first_row;
    Upcoming upcoming = {weights + TILE_OUTPUTS * stride, weights + TILE_OUTPUTS * stride};
    Floats totals[TILE_ROWS][TILE_PANELS];
    WeightPanel panels[TILE_PANELS];

    memset(totals, 0, n_rows * sizeof(totals[0]));
    for (size_t at = 0; at < n_blocks; at++) {
        uint32_t row = 0;

        upcoming.end += TILE_OUTPUTS * format.size;
        _Pragma("GCC unroll 1") for (size_t p = 0; p < TILE_PANELS; p++) panel_fill(
            &panels[p], format, weights + p * LANES * stride + at * format.size, stride, plan->codebook);
        for (; row + TILE_INPUTS <= n_rows; row += TILE_INPUTS)
            tile_add(format, chain, panels, inputs + row, TILE_INPUTS, at, totals + row, &upcoming);
        for (; row + 2 <= n_rows; row += 2)
            tile_add(format, chain, panels, inputs + row, 2, at, totals + row, &upcoming);
        if (row < n_rows)
            tile_add(format, chain, panels, inputs + row, 1, at, totals + row, &upcoming);
    }
    for (uint32_t row = 0; row < n_rows; row++)
        memcpy(job->outputs[first_row + row] + output, totals[row], sizeof(totals[row]));
}

/* The rows are split evenly, since each part unpacks the weights again. */
INLINE void multiply_tiles(Format format, Chain chain, const KernelPlan *plan, const KernelJob *job) {
    uint32_t n_parts = (job->n_rows + TILE_ROWS - 1) / TILE_ROWS;
    uint32_t part = (uint32_t)align_up((job->n_rows + n_parts - 1) / n_parts, TILE_INPUTS);

    for (uint32_t row = 0; row < job->n_rows; row += part)
        for (size_t output = job->first_output; output < job->end_output; output += TILE_OUTPUTS)
            multiply_tile(format, chain, plan, job, output, row, MIN(part, job->n_rows - row));
}
