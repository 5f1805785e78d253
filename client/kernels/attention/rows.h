/* The loops for chains that take one position at a time. They take LANES positions that are not masked, and
 * compute all heads' scores, then all their weights, and then all their sums of values. A head's steps each
 * wait for the one before, so that order is what lets the processor overlap them. */
#pragma once

#include "client/kernels/attention/softmax.h"

/* Their sums take half the registers. */
#define SET_HEADS (2 * VECTOR_ROWS)
/* ggml's dot product has so many sums, and as many vectors of values are taken at a time. */
#define STEP_VECTORS 4
#define STEP (STEP_VECTORS * LANES)
#define Q8_0_SIZE (format_of(Q8_0).size)

/* Lanes beyond `n` repeat the first. The rows are those of the first group. */
typedef struct {
    const char *keys[LANES], *values[LANES];
    uint16_t biases[LANES];
    int n;
} Positions;

typedef struct {
    const Attention *problem;
    const uint16_t *mask;
    const int32_t *cells;
    size_t sequence, next, end;
} PositionCursor;

/* Heads that are computed together. They are of one group, whose keys and values they share while those are
 * in registers, or are several whole groups. */
typedef struct {
    uint32_t first; /* among the chunk's heads */
    int n_heads, n_groups;
    size_t key_offset, value_offset; /* where the first group lies in a cell */
} HeadSet;

typedef struct {
    /* These say how each position changes a head's sums. They shrink if the maximum rises, and its value is
     * added with a weight. The weights are first the dot products. */
    Floats shrinks[MOST_CHUNK_HEADS], weights[MOST_CHUNK_HEADS];
    unsigned rises[MOST_CHUNK_HEADS]; /* a bit for each position */
    Softmax softmaxes[MOST_CHUNK_HEADS];

    const Attention *problem;
    bool rounds_to_float16;
    const Positions *positions, *upcoming;
    const float *queries;
    float *sums;
} Heads;

INLINE size_t cache_bytes(int type, size_t n) {
    return type == CACHE_F16 ? n * sizeof(uint16_t) : n / BLOCK * Q8_0_SIZE;
}

static void take_positions(PositionCursor *cursor, Positions *to) {
    const Attention *problem = cursor->problem;
    size_t next = cursor->next;
    int n = 0;

    for (; n < LANES && next < cursor->end; next++) {
        int64_t cell = cursor->cells ? cursor->cells[next] : (int64_t)next;

        if (cursor->mask[next] == FLOAT16_MASKED || cell < 0)
            continue;
        to->keys[n] = view_row(problem->keys, (size_t)cell, 0, cursor->sequence);
        to->values[n] = view_row(problem->values, (size_t)cell, 0, cursor->sequence);
        to->biases[n++] = cursor->mask[next];
    }
    cursor->next = next;
    to->n = n;
    for (; n && n < LANES; n++) {
        to->keys[n] = to->keys[0];
        to->values[n] = to->values[0];
        to->biases[n] = to->biases[0];
    }
}

INLINE void score_float16(Heads *heads, uint32_t first, int n_heads, size_t offset, size_t size,
                          bool is_rounded) {
    const float *queries = heads->queries + first * size;
    const Positions *positions = heads->positions, *upcoming = heads->upcoming;
    Floats dots[SET_HEADS][LANES];

    for (int p = 0; p < LANES; p++) {
        const uint16_t *key = (const uint16_t *)(positions->keys[p] + offset);
        const char *next = upcoming->keys[p] + offset;
        Floats sums[SET_HEADS][STEP_VECTORS];

        /* ggml adds the first products to 0. That changes only a zero's sign, which no exponential shows. */
        prefetch_bytes(next, cache_bytes(CACHE_F16, STEP));
        UNROLLED_FOR (v, STEP_VECTORS)
            UNROLLED_FOR (h, n_heads)
                sums[h][v] = from_float16(key + v * LANES) * load_floats(queries + h * size + v * LANES);
        for (size_t at = STEP; at < size; at += STEP) {
            prefetch_bytes(next + at * sizeof(uint16_t), cache_bytes(CACHE_F16, STEP));
            UNROLLED_FOR (v, STEP_VECTORS)
                UNROLLED_FOR (h, n_heads)
                    sums[h][v] = fused(from_float16(key + at + v * LANES),
                                       load_floats(queries + h * size + at + v * LANES), sums[h][v]);
        }
        UNROLLED_FOR (h, n_heads)
            dots[h][p] = add_four(sums[h], !is_rounded);
    }
    for (int h = 0; h < n_heads; h++)
        heads->weights[first + h] = add_across(dots[h], LANES, is_rounded && LANES == ROW_LANES);
}

/* The query is in Q8_0 too, with its scales as floats after the blocks. Each key takes one row of a vector.
 */
INLINE void score_q8_0(Heads *heads, uint32_t first, int n_heads, size_t offset) {
    size_t size = heads->problem->key_size, n_blocks = size / BLOCK;
    Floats dots[SET_HEADS][ROW_LANES];

    for (int p = 0; p < ROW_LANES; p++) {
        const char *const *keys = heads->positions->keys + p;
        Rows rows = {(const uint8_t *)keys[0] + offset, (size_t)(keys[LANES - ROW_LANES] - keys[0])};
        Floats sums[SET_HEADS] = {0};

        for (size_t block = 0, at = 0; block < n_blocks; block++, at += Q8_0_SIZE) {
            Bytes quants = load_rows(rows, at + sizeof(uint16_t));
            Floats d = load_float16(rows, at);

            UNROLLED_FOR (row, VECTOR_ROWS)
                prefetch_bytes(heads->upcoming->keys[p + row * ROW_LANES] + offset + at, Q8_0_SIZE);
            UNROLLED_FOR (h, n_heads) {
                const float *query = heads->queries + (first + h) * size;
                Words pairs = dot2_signed(quants, repeat_row((const char *)query + at + sizeof(uint16_t)));

                sums[h] = fused(d * query[size - n_blocks + block],
                                to_floats(dot_words((Ints){0}, pairs, (Words){0} + 1)), sums[h]);
            }
        }
        UNROLLED_FOR (h, n_heads)
            dots[h][p] = sums[h];
    }
    for (int h = 0; h < n_heads; h++)
        heads->weights[first + h] = add_across(dots[h], ROW_LANES, false);
}

INLINE void score_group(Heads *heads, uint32_t first, int n_heads, size_t offset) {
    size_t size = heads->problem->key_size;

    if (heads->problem->key_type == CACHE_Q8_0)
        score_q8_0(heads, first, n_heads, offset);
    else if (heads->rounds_to_float16 && size == STEP)
        score_float16(heads, first, n_heads, offset, STEP, true);
    else if (heads->rounds_to_float16)
        score_float16(heads, first, n_heads, offset, size, true);
    else if (size == STEP)
        score_float16(heads, first, n_heads, offset, STEP, false);
    else
        score_float16(heads, first, n_heads, offset, size, false);
}

__attribute__((noinline)) static void score(Heads *heads, const HeadSet *set) {
    int n_heads = set->n_groups > 1 ? (int)heads->problem->group : set->n_heads;

    for (int group = 0; group < set->n_groups; group++) {
        uint32_t first = set->first + group * n_heads;
        size_t offset = set->key_offset + group * heads->problem->keys.head;

        if (n_heads == SET_HEADS)
            score_group(heads, first, SET_HEADS, offset);
        else if (n_heads == 2)
            score_group(heads, first, 2, offset);
        else
            score_group(heads, first, 1, offset);
    }
}

__attribute__((noinline)) static void weigh_rising(Heads *heads, uint32_t h, Floats scores) {
    Softmax *softmax = &heads->softmaxes[h];
    int n = heads->positions->n;
    Floats gaps = {0};
    Ints is_rising = {0};

    for (int p = 0; p < n; p++) {
        is_rising[p] = -(scores[p] > softmax->max);
        gaps[p] = is_rising[p] ? softmax->max - scores[p] : scores[p] - softmax->max;
        softmax->max = is_rising[p] ? scores[p] : softmax->max;
        heads->rises[h] |= (unsigned)is_rising[p] & 1U << p;
    }
    gaps = libm_exp(gaps);
    heads->shrinks[h] = choose(is_rising, gaps, splat(1));
    heads->weights[h] = choose(is_rising, splat(1), gaps);
    for (int p = 0; p < n; p++)
        softmax->sum = fmaf(softmax->sum, heads->shrinks[h][p], heads->weights[h][p]);
}

__attribute__((noinline)) static void weigh(Heads *heads, uint32_t n_heads) {
    const Floats biases = from_float16(heads->positions->biases);
    float scale = score_scale(heads->problem), soft_cap = heads->problem->soft_cap;
    uint32_t steady[MOST_CHUNK_HEADS], n_steady = 0;

    for (uint32_t h = 0; h < n_heads; h++) {
        Floats scores = heads->weights[h] * scale, max = splat(heads->softmaxes[h].max);

        scores = (soft_cap != 0 ? cap_softly(scores, soft_cap) : scores) + biases;
        heads->rises[h] = 0;
        if (heads->positions->n < LANES || lanes_above(scores, max)) {
            weigh_rising(heads, h, scores);
            continue;
        }
        heads->weights[h] = scores - max;
        steady[n_steady++] = h;
    }
    for (uint32_t i = 0; i < n_steady; i++)
        heads->weights[steady[i]] = libm_exp(heads->weights[steady[i]]);
    for (uint32_t i = 0; i < n_steady; i++)
        UNROLLED_FOR (p, LANES)
            heads->softmaxes[steady[i]].sum += heads->weights[steady[i]][p];
}

INLINE Floats load_values(int type, const char *row, size_t at) {
    if (type == CACHE_F16)
        return from_float16((const uint16_t *)row + at);

    const uint8_t *block = (const uint8_t *)row + at / BLOCK * Q8_0_SIZE;
    return from_int8((const int8_t *)block + sizeof(uint16_t) + at % BLOCK) * load_float16((Rows){block}, 0);
}

INLINE Floats round_if(bool is_rounded, Floats values) {
    return is_rounded ? round_to_float16(values) : values;
}

INLINE void add_values(const Heads *heads, const HeadSet *set, int n_heads, int n_groups, int type,
                       bool is_rounded) {
    const Positions *positions = heads->positions, *upcoming = heads->upcoming;
    const float(*weights)[LANES] = (const void *)(heads->weights + set->first);
    const unsigned *rises = heads->rises + set->first;
    size_t size = heads->problem->value_size, group_stride = heads->problem->values.head;
    float *kept = heads->sums + set->first * size;
    int group_heads = n_heads / n_groups;
    unsigned any_rises = 0;

    UNROLLED_FOR (h, n_heads)
        any_rises |= rises[h];
    for (size_t at = 0; at < size; at += STEP) {
        size_t offset = set->value_offset + cache_bytes(type, at);
        Floats sums[SET_HEADS][STEP_VECTORS];

        UNROLLED_FOR (h, n_heads)
            UNROLLED_FOR (v, STEP_VECTORS)
                sums[h][v] = load_floats(kept + h * size + at + v * LANES);
        for (int p = 0; p < positions->n; p++) {
            if (__builtin_expect(any_rises >> p & 1, 0))
                UNROLLED_FOR (h, n_heads) {
                    float shrink = rises[h] ? heads->shrinks[set->first + h][p] : 1;

                    UNROLLED_FOR (v, STEP_VECTORS)
                        sums[h][v] = round_if(is_rounded, sums[h][v] * shrink);
                }
            UNROLLED_FOR (group, n_groups) {
                const char *row = positions->values[p] + offset + group * group_stride;

                prefetch_bytes(upcoming->values[p] + offset + group * group_stride, cache_bytes(type, STEP));
                UNROLLED_FOR (v, STEP_VECTORS) {
                    Floats values = load_values(type, row, (size_t)v * LANES);

                    UNROLLED_FOR (k, group_heads) {
                        int h = group * group_heads + k;

                        sums[h][v] = round_if(is_rounded, fused(values, splat(weights[h][p]), sums[h][v]));
                    }
                }
            }
        }
        UNROLLED_FOR (h, n_heads)
            UNROLLED_FOR (v, STEP_VECTORS)
                store_floats(kept + h * size + at + v * LANES, sums[h][v]);
    }
}

INLINE void add_values_as(const Heads *heads, const HeadSet *set, int n_heads, int n_groups) {
    if (heads->problem->value_type == CACHE_Q8_0)
        add_values(heads, set, n_heads, n_groups, CACHE_Q8_0, false);
    else if (heads->rounds_to_float16)
        add_values(heads, set, n_heads, n_groups, CACHE_F16, true);
    else
        add_values(heads, set, n_heads, n_groups, CACHE_F16, false);
}

__attribute__((noinline)) static void add_set_values(const Heads *heads, const HeadSet *set) {
    if (set->n_groups == SET_HEADS)
        add_values_as(heads, set, SET_HEADS, SET_HEADS);
    else if (set->n_groups == 2)
        add_values_as(heads, set, SET_HEADS, 2);
    else if (set->n_heads == SET_HEADS)
        add_values_as(heads, set, SET_HEADS, 1);
    else if (set->n_heads == 2)
        add_values_as(heads, set, 2, 1);
    else
        add_values_as(heads, set, 1, 1);
}

static void prepare_query(const AttentionWork *work, const float *from, float *to) {
    size_t size = work->problem.key_size, n_blocks = size / BLOCK;

    if (work->problem.key_type == CACHE_F16) {
        for (size_t i = 0; i < size; i += LANES)
            store_floats(to + i, round_if(work->chain.rounds_to_float16, load_floats(from + i)));
        return;
    }
    work->problem.quantise_query(from, to, (int64_t)size);
    for (size_t block = 0; block < n_blocks; block++)
        to[size - n_blocks + block] = load_float16((Rows){(const uint8_t *)to}, block * Q8_0_SIZE)[0];
}

/* Returns the number of sets. Each has SET_HEADS heads if it can, and else two or one. */
static size_t form_sets(const Attention *problem, uint32_t first_head, uint32_t n_heads, HeadSet *sets) {
    size_t n = 0;

    for (uint32_t first = 0; first < n_heads; first += sets[n++].n_heads) {
        uint32_t group = (first_head + first) / problem->group, place = (first_head + first) % problem->group;
        uint32_t left = n_heads - first;
        bool spans_groups = !place && SET_HEADS % problem->group == 0 && left >= SET_HEADS;
        uint32_t most = spans_groups ? left : MIN(left, problem->group - place);
        int size = most >= SET_HEADS ? SET_HEADS : MIN((int)most, 2);

        sets[n] = (HeadSet){first, size, (int)divide_up(size, problem->group), group * problem->keys.head,
                            group * problem->values.head};
    }
    return n;
}

static void walk_positions(PositionCursor cursor, Heads *heads, uint32_t first_head, uint32_t n_heads) {
    HeadSet sets[MOST_CHUNK_HEADS];
    size_t n_sets = form_sets(heads->problem, first_head, n_heads, sets);
    Positions buffers[2], *positions = buffers, *upcoming = buffers + 1;

    for (take_positions(&cursor, positions); positions->n;) {
        take_positions(&cursor, upcoming);
        heads->positions = positions;
        heads->upcoming = upcoming->n ? upcoming : positions;
        for (size_t i = 0; i < n_sets; i++)
            score(heads, &sets[i]);
        weigh(heads, n_heads);
        for (size_t i = 0; i < n_sets; i++)
            add_set_values(heads, &sets[i]);
        upcoming = positions;
        positions = buffers + (positions == buffers);
    }
}

static void attend_by_rows(const AttentionWork *work, uint32_t chunk, float *scratch) {
    const Attention *problem = &work->problem;
    uint32_t first_head = chunk % work->n_parts * work->chunk_size, walk = chunk / work->n_parts;
    uint32_t n_heads = MIN(work->chunk_size, problem->n_heads - first_head);
    size_t split = walk % work->n_splits, token = walk / work->n_splits % problem->n_tokens;
    size_t sequence = walk / work->n_splits / problem->n_tokens, size = problem->value_size;
    size_t length = divide_up(problem->n_positions, work->n_splits);
    float *queries = scratch + n_heads * size;
    Heads heads;
    Softmax *softmaxes = heads.softmaxes;

    memset(scratch, 0, n_heads * size * sizeof(float));
    for (uint32_t h = 0; h < n_heads; h++) {
        softmaxes[h] = (Softmax){-INFINITY, 0};
        prepare_query(work, (const float *)view_row(problem->queries, token, first_head + h, sequence),
                      queries + (size_t)h * problem->key_size);
    }

    PositionCursor cursor = {problem,
                             (const uint16_t *)view_row(problem->mask, token, 0, sequence),
                             problem->cells.data ? (const int32_t *)view_row(problem->cells, 0, 0, sequence)
                                                 : NULL,
                             sequence,
                             split * length,
                             MIN((split + 1) * length, problem->n_positions)};
    heads.problem = problem;
    heads.rounds_to_float16 = work->chain.rounds_to_float16;
    heads.queries = queries;
    heads.sums = scratch;
    walk_positions(cursor, &heads, first_head, n_heads);

    for (uint32_t h = 0, head = first_head; h < n_heads; h++, head++) {
        size_t place = (size_t)head * work->n_splits + split;
        bool is_split = work->chain.walk == WALK_SPLIT;
        float *values =
            is_split ? work->split_values + place * size : output_of(problem, sequence, token, head);

        memcpy(values, scratch + h * size, size * sizeof(float));
        if (!is_split) {
            finish_head(work, head, softmaxes[h], values);
            continue;
        }
        if (split == 0)
            add_sink(work, head, &softmaxes[h], values);
        work->split_softmaxes[place] = softmaxes[h];
    }
}
