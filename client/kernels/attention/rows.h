/* The loops for chains that take one position at a time. A vector has the scores of LANES positions that are
 * not masked, and up to TEAM_HEADS heads of a group share each key and value while it is in registers. */
#pragma once

#include "client/kernels/attention/exp.h"
#include "client/kernels/attention/finish.h"

#define TEAM_HEADS (2 * VECTOR_ROWS)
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

/* The heads that are computed together, and where their group lies in a cell. */
typedef struct {
    const Attention *problem;
    bool rounds_to_float16;
    const Positions *positions;
    const char *ahead[2][LANES]; /* So many rows of keys and of values are fetched while as many are used. */
    size_t key_offset, value_offset;
    const float *queries;
    float *sums;
    Softmax *softmaxes;
} Team;

/* How each position changes the sums of each head: they shrink if the maximum rises, and its value is added.
 */
typedef struct {
    Floats shrinks[TEAM_HEADS], weights[TEAM_HEADS];
    unsigned rises; /* a bit for each position at which any of the heads' does */
} Weighing;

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

INLINE void prefetch_bytes(const char *from, size_t size) {
    UNROLLED_FOR (line, (int)divide_up(size, CACHE_LINE))
        __builtin_prefetch(from + (size_t)line * CACHE_LINE, 0, 2);
}

INLINE void score_float16(const Team *team, int n_heads, bool is_rounded, Floats *scores) {
    size_t size = team->problem->key_size;
    Floats dots[TEAM_HEADS][LANES];

    for (int p = 0; p < LANES; p++) {
        const uint16_t *key = (const uint16_t *)(team->positions->keys[p] + team->key_offset);
        const char *next = team->ahead[0][p];
        Floats sums[TEAM_HEADS][STEP_VECTORS] = {0};
        size_t at = 0;

        do {
            prefetch_bytes(next + at * sizeof(uint16_t), cache_bytes(CACHE_F16, STEP));
            UNROLLED_FOR (v, STEP_VECTORS) {
                Floats part = from_float16(key + at + v * LANES);

                UNROLLED_FOR (h, n_heads)
                    sums[h][v] =
                        fused(part, load_floats(team->queries + h * size + at + v * LANES), sums[h][v]);
            }
        } while ((at += STEP) < size);
        UNROLLED_FOR (h, n_heads)
            dots[h][p] = add_four(sums[h], !is_rounded);
    }
    for (int h = 0; h < n_heads; h++)
        scores[h] = add_across(dots[h], LANES, is_rounded && LANES == ROW_LANES);
}

/* The query is in Q8_0 too, with its scales as floats after the blocks. Each key takes one row of a vector.
 */
INLINE void score_q8_0(const Team *team, int n_heads, Floats *scores) {
    size_t size = team->problem->key_size, n_blocks = size / BLOCK;
    Floats dots[TEAM_HEADS][ROW_LANES];

    for (int p = 0; p < ROW_LANES; p++) {
        const char *const *keys = team->positions->keys + p;
        Rows rows = {(const uint8_t *)keys[0] + team->key_offset,
                     (size_t)(keys[LANES - ROW_LANES] - keys[0])};
        Floats sums[TEAM_HEADS] = {0};

        for (size_t block = 0, at = 0; block < n_blocks; block++, at += Q8_0_SIZE) {
            Bytes quants = load_rows(rows, at + sizeof(uint16_t));
            Floats d = load_float16(rows, at);

            UNROLLED_FOR (row, VECTOR_ROWS)
                prefetch_bytes(team->ahead[0][p + row * ROW_LANES] + at, Q8_0_SIZE);
            UNROLLED_FOR (h, n_heads) {
                const float *query = team->queries + h * size;
                Words pairs = dot2_signed(quants, repeat_row((const char *)query + at + sizeof(uint16_t)));

                sums[h] = fused(d * query[size - n_blocks + block],
                                to_floats(dot_words((Ints){0}, pairs, (Words){0} + 1)), sums[h]);
            }
        }
        UNROLLED_FOR (h, n_heads)
            dots[h][p] = sums[h];
    }
    for (int h = 0; h < n_heads; h++)
        scores[h] = add_across(dots[h], ROW_LANES, false);
}

/* Returns the positions at which the maximum rises. */
__attribute__((noinline)) static unsigned weigh_rising(Softmax *softmax, Floats scores, int n,
                                                       Floats *shrinks, Floats *weights) {
    Floats gaps = {0};
    Ints is_rising = {0};
    unsigned rises = 0;

    for (int p = 0; p < n; p++) {
        is_rising[p] = -(scores[p] > softmax->max);
        gaps[p] = is_rising[p] ? softmax->max - scores[p] : scores[p] - softmax->max;
        softmax->max = is_rising[p] ? scores[p] : softmax->max;
        rises |= (unsigned)is_rising[p] & 1U << p;
    }
    gaps = libm_exp(gaps);
    *shrinks = choose(is_rising, gaps, splat(1));
    *weights = choose(is_rising, splat(1), gaps);
    for (int p = 0; p < n; p++)
        softmax->sum = fmaf(softmax->sum, (*shrinks)[p], (*weights)[p]);
    return rises;
}

INLINE void weigh(const Team *team, int n_heads, const Floats *dots, Weighing *weighing) {
    const Attention *problem = team->problem;
    const Floats biases = from_float16(team->positions->biases);
    int n = team->positions->n;

    weighing->rises = 0;
    for (int h = 0; h < n_heads; h++) {
        Softmax *softmax = &team->softmaxes[h];
        Floats scores = dots[h] * score_scale(problem);

        scores = (problem->soft_cap != 0 ? cap_softly(scores, problem->soft_cap) : scores) + biases;
        if (n < LANES || lanes_above(scores, splat(softmax->max))) {
            weighing->rises |= weigh_rising(softmax, scores, n, &weighing->shrinks[h], &weighing->weights[h]);
            continue;
        }
        weighing->shrinks[h] = splat(1);
        weighing->weights[h] = libm_exp(scores - softmax->max);
        /* Loading the weights from memory is quicker than taking them out of a register. */
        __asm__("" : "+m"(weighing->weights[h]));

        float sum = softmax->sum;
        UNROLLED_FOR (p, LANES)
            sum += ((const float *)&weighing->weights[h])[p];
        softmax->sum = sum;
    }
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

INLINE void add_values(const Team *team, int n_heads, int type, bool is_rounded, const Weighing *weighing) {
    size_t size = team->problem->value_size;

    for (size_t at = 0; at < size; at += STEP) {
        size_t offset = team->value_offset + cache_bytes(type, at);
        Floats sums[TEAM_HEADS][STEP_VECTORS];

        UNROLLED_FOR (h, n_heads)
            UNROLLED_FOR (v, STEP_VECTORS)
                sums[h][v] = load_floats(team->sums + h * size + at + v * LANES);
        for (int p = 0; p < team->positions->n; p++) {
            const char *row = team->positions->values[p] + offset;

            prefetch_bytes(team->ahead[1][p] + cache_bytes(type, at), cache_bytes(type, STEP));
            if (__builtin_expect(weighing->rises >> p & 1, 0))
                UNROLLED_FOR (h, n_heads)
                    UNROLLED_FOR (v, STEP_VECTORS)
                        sums[h][v] =
                            round_if(is_rounded, sums[h][v] * ((const float *)&weighing->shrinks[h])[p]);
            UNROLLED_FOR (v, STEP_VECTORS) {
                Floats values = load_values(type, row, (size_t)v * LANES);

                UNROLLED_FOR (h, n_heads)
                    sums[h][v] =
                        round_if(is_rounded,
                                 fused(values, splat(((const float *)&weighing->weights[h])[p]), sums[h][v]));
            }
        }
        UNROLLED_FOR (h, n_heads)
            UNROLLED_FOR (v, STEP_VECTORS)
                store_floats(team->sums + h * size + at + v * LANES, sums[h][v]);
    }
}

INLINE void attend_as_team(const Team *team, int n_heads) {
    Floats dots[TEAM_HEADS];
    Weighing weighing;

    if (team->problem->key_type == CACHE_Q8_0)
        score_q8_0(team, n_heads, dots);
    else if (team->rounds_to_float16)
        score_float16(team, n_heads, true, dots);
    else
        score_float16(team, n_heads, false, dots);
    weigh(team, n_heads, dots, &weighing);
    if (team->problem->value_type == CACHE_Q8_0)
        add_values(team, n_heads, CACHE_Q8_0, false, &weighing);
    else if (team->rounds_to_float16)
        add_values(team, n_heads, CACHE_F16, true, &weighing);
    else
        add_values(team, n_heads, CACHE_F16, false, &weighing);
}

/* Takes as many of `most` heads as make a team, and returns that number. */
__attribute__((noinline)) static uint32_t attend_as_largest_team(const Team *team, uint32_t most) {
    if (most >= TEAM_HEADS) {
        attend_as_team(team, TEAM_HEADS);
        return TEAM_HEADS;
    }
    if (TEAM_HEADS > 2 && most >= 2) {
        attend_as_team(team, 2);
        return 2;
    }
    attend_as_team(team, 1);
    return 1;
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

/* Goes through the next positions in the order of memory, one group's row at a time. */
typedef struct {
    const Positions *positions;
    size_t first_group, end_group, group, position;
} Lookout;

INLINE void look_ahead(Lookout *lookout, Team *team) {
    for (int i = 0; i < LANES; i++) {
        team->ahead[0][i] =
            lookout->positions->keys[lookout->position] + lookout->group * team->problem->keys.head;
        team->ahead[1][i] =
            lookout->positions->values[lookout->position] + lookout->group * team->problem->values.head;
        if (++lookout->group == lookout->end_group) {
            lookout->group = lookout->first_group;
            lookout->position++;
        }
    }
}

/* `team` has the first head's state. All groups take the same positions in turn, which follows the memory. */
static void walk_positions(PositionCursor cursor, const Team *first, uint32_t first_head, uint32_t end_head) {
    const Attention *problem = first->problem;
    uint32_t first_group = first_head / problem->group, end_group = (end_head - 1) / problem->group + 1;
    Positions buffers[2], *positions = buffers, *upcoming = buffers + 1;

    for (take_positions(&cursor, positions); positions->n;) {
        Lookout lookout = {upcoming, first_group, end_group, first_group};
        Team team = *first;

        take_positions(&cursor, upcoming);
        lookout.positions = upcoming->n ? upcoming : positions;
        team.positions = positions;
        for (uint32_t head = first_head, group = first_group; head < end_head; group++) {
            uint32_t end = MIN((group + 1) * problem->group, end_head);

            team.key_offset = group * problem->keys.head;
            team.value_offset = group * problem->values.head;
            look_ahead(&lookout, &team);
            while (head < end) {
                size_t n = attend_as_largest_team(&team, end - head);

                head += (uint32_t)n;
                team.queries += n * problem->key_size;
                team.sums += n * problem->value_size;
                team.softmaxes += n;
            }
        }
        upcoming = positions;
        positions = buffers + (positions == buffers);
    }
}

static void attend_by_rows(const AttentionWork *work, uint32_t piece, float *scratch) {
    const Attention *problem = &work->problem;
    uint32_t first_head = piece % work->n_parts * work->piece_size, walk = piece / work->n_parts;
    uint32_t n_heads = MIN(work->piece_size, problem->n_heads - first_head);
    size_t chunk = walk % work->n_chunks, token = walk / work->n_chunks % problem->n_tokens;
    size_t sequence = walk / work->n_chunks / problem->n_tokens, size = problem->value_size;
    size_t length = divide_up(problem->n_positions, work->n_chunks);
    float *queries = scratch + n_heads * size;
    Softmax softmaxes[MOST_PIECE_HEADS];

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
                             chunk * length,
                             MIN((chunk + 1) * length, problem->n_positions)};
    Team team = {problem, work->chain.rounds_to_float16, .queries = queries, .sums = scratch,
                 .softmaxes = softmaxes};
    walk_positions(cursor, &team, first_head, first_head + n_heads);

    for (uint32_t h = 0, head = first_head; h < n_heads; h++, head++) {
        size_t place = (size_t)head * work->n_chunks + chunk;
        bool is_split = work->chain.walk == WALK_SPLIT;
        float *values =
            is_split ? work->chunk_values + place * size : output_of(problem, sequence, token, head);

        memcpy(values, scratch + h * size, size * sizeof(float));
        if (!is_split) {
            finish_head(work, head, softmaxes[h], values);
            continue;
        }
        if (chunk == 0)
            add_sink(work, head, &softmaxes[h], values);
        work->chunk_softmaxes[place] = softmaxes[h];
    }
}
