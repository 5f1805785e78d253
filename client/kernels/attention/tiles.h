/* The loops for the chain of tiles. Each lane belongs to one query, so both products and the softmax are
 * plain arithmetic on whole vectors, and no key is ever transposed.
 *
 * The including file sets BLOCK_VECTORS and BLOCK_ROWS, so that their product fills most of the registers. */
#pragma once

#include "client/kernels/attention/softmax.h"

#define BLOCK_QUERIES (BLOCK_VECTORS * LANES)
#define MOST_BLOCKS (MOST_CHUNK_QUERIES / BLOCK_QUERIES)

/* One number for each query of a block. */
typedef Floats Across[BLOCK_VECTORS];

/* Queries are numbered through a group's heads and then its tokens, so a block has few rows of the mask. */
typedef struct {
    uint32_t n; /* Lanes beyond this repeat the last query. */
    uint32_t tokens[BLOCK_QUERIES], heads[BLOCK_QUERIES];
    Across *queries, *sums;
    Across maxima, totals;
} QueryBlock;

typedef struct {
    const Attention *problem;
    size_t sequence, group, first, n; /* The last two are of its positions. */
    float *keys, *values;             /* Their rows are padded. */
} Tile;

typedef enum { MASK_ALL, MASK_NONE, MASK_MIXED } Masking;

INLINE const uint16_t *mask_of(const Tile *tile, size_t token) {
    return (const uint16_t *)view_row(tile->problem->mask, token, 0, tile->sequence) + tile->first;
}

/* Most tiles of a prompt are wholly before its tokens, or wholly after them. */
static Masking classify(const Tile *tile, size_t first_token, size_t last_token) {
    UnsignedWords biases = {0}, unmasked = {0};

    for (size_t token = first_token; token <= last_token; token++) {
        const uint16_t *mask = mask_of(tile, token);
        size_t p = 0;

        for (UnsignedWords some; p + 2 * LANES <= tile->n; p += 2 * LANES) {
            memcpy(&some, mask + p, sizeof(some));
            biases |= some;
            unmasked |= some ^ FLOAT16_MASKED;
        }
        for (; p < tile->n; p++) {
            biases[0] |= mask[p];
            unmasked[0] |= mask[p] ^ FLOAT16_MASKED;
        }
    }
    if (!lanes_unequal(to_floats((Ints)unmasked), splat(0)))
        return MASK_ALL;
    return lanes_unequal(to_floats((Ints)biases), splat(0)) ? MASK_MIXED : MASK_NONE;
}

/* ggml reads the first cell for a position that has none. */
INLINE size_t cell_of(const Tile *tile, size_t position) {
    View cells = tile->problem->cells;

    return cells.data ? (size_t)MAX(((const int32_t *)view_row(cells, 0, 0, tile->sequence))[position], 0)
                      : position;
}

/* It also fetches the next tile's rows, which the products then leave plenty of time for. */
static void widen_rows(const Tile *tile, View view, size_t size, float *to) {
    for (size_t p = 0; p < TILE_POSITIONS; p++, to += size + TILE_PADDING) {
        if (p >= tile->n) {
            memset(to, 0, size * sizeof(float));
            continue;
        }

        size_t ahead = MIN(tile->first + p + TILE_POSITIONS, tile->problem->n_positions - 1);
        const uint16_t *row =
            (const uint16_t *)view_row(view, cell_of(tile, tile->first + p), tile->group, tile->sequence);
        const uint16_t *next =
            (const uint16_t *)view_row(view, cell_of(tile, ahead), tile->group, tile->sequence);
        for (size_t i = 0; i < size; i += 2 * LANES) {
            __builtin_prefetch(next + i, 0, 2);
            store_floats(to + i, from_float16(row + i));
            store_floats(to + i + LANES, from_float16(row + i + LANES));
        }
    }
}

/* Adds to each row of `sums` its `depth` products, in order. */
INLINE void add_block_products(Across sums[BLOCK_ROWS], const float *factors, size_t row_stride,
                               size_t depth_stride, const Across *vectors, size_t depth) {
    _Pragma("GCC unroll 4") for (size_t k = 0; k < depth; k++, factors += depth_stride)
        UNROLLED_FOR (row, BLOCK_ROWS) {
        Floats factor = splat(factors[row * row_stride]);

        UNROLLED_FOR (v, BLOCK_VECTORS)
            sums[row][v] = fused(factor, vectors[k][v], sums[row][v]);
    }
}

__attribute__((noinline)) static void score_block(const Tile *tile, const QueryBlock *block, Across *scores) {
    size_t size = tile->problem->key_size, stride = size + TILE_PADDING;
    float scale = score_scale(tile->problem);

    for (size_t p = 0; p < TILE_POSITIONS; p += BLOCK_ROWS) {
        Across sums[BLOCK_ROWS] = {0};

        add_block_products(sums, tile->keys + p * stride, stride, 1, block->queries, size);
        UNROLLED_FOR (row, BLOCK_ROWS)
            UNROLLED_FOR (v, BLOCK_VECTORS)
                scores[p + row][v] = sums[row][v] * scale;
    }
}

/* A query from which the mask hides the whole tile stays as it is, even if the tile is not finite. So its
 * result does not depend on the other queries of its block. */
static void add_mask(const Tile *tile, const QueryBlock *block, Across *scores, Ints *is_hidden) {
    uint16_t rows[LANES][TILE_POSITIONS];

    for (int v = 0; v < BLOCK_VECTORS; v++) {
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(rows[lane], mask_of(tile, block->tokens[v * LANES + lane]), tile->n * sizeof(uint16_t));
            for (size_t p = tile->n; p < TILE_POSITIONS; p++)
                rows[lane][p] = FLOAT16_MASKED;
        }
        is_hidden[v] = (Ints){0} - 1;
        for (size_t first = 0; first < TILE_POSITIONS; first += LANES) {
            Floats biases[LANES];

            UNROLLED_FOR (lane, LANES)
                biases[lane] = from_float16(rows[lane] + first);
            transpose_floats(biases);
            UNROLLED_FOR (i, LANES) {
                scores[first + i][v] += biases[i];
                is_hidden[v] &= biases[i] == -INFINITY;
            }
        }
        for (size_t p = 0; p < TILE_POSITIONS; p++)
            scores[p][v] = choose(is_hidden[v], splat(-INFINITY), scores[p][v]);
    }
}

/* Turns one vector's scores into weights, and returns their sum in two halves. ggml adds LANES positions at a
 * time as a tree of floats, and those sums as doubles. */
INLINE void exponentiate(Across *scores, int v, Floats max, Doubles sums[2]) {
    for (size_t first = 0; first < TILE_POSITIONS; first += LANES) {
        Floats tree[LANES];

        UNROLLED_FOR (i, LANES)
            tree[i] = scores[first + i][v] = tile_exp(scores[first + i][v] - max);
        UNROLLED_FOR (level, __builtin_ctz(LANES))
            UNROLLED_FOR (i, LANES / 2 >> level)
                tree[i] += tree[i + (LANES / 2 >> level)];
        UNROLLED_FOR (half, 2)
            sums[half] += to_doubles(tree[0], half);
    }
}

/* A query whose greatest score is minus infinity gets weights of 0. */
__attribute__((noinline)) static void weigh_block(QueryBlock *block, Across *scores, Across shrinks) {
    Across maxima;

    UNROLLED_FOR (v, BLOCK_VECTORS)
        maxima[v] = splat(-INFINITY);
    for (size_t p = 0; p < TILE_POSITIONS; p++)
        UNROLLED_FOR (v, BLOCK_VECTORS)
            maxima[v] = maximum(maxima[v], scores[p][v]);
    for (int v = 0; v < BLOCK_VECTORS; v++) {
        Floats old = block->maxima[v], max = maximum(maxima[v], old);
        Ints is_live = maxima[v] != -INFINITY;
        Doubles sums[2] = {0};

        shrinks[v] = lanes_above(max, old) ? libm_exp(choose(max > old, old - max, splat(0))) : splat(1);
        exponentiate(scores, v, max, sums);

        Floats total = block->totals[v] * shrinks[v];
        total = from_doubles(to_doubles(total, 0) + sums[0], to_doubles(total, 1) + sums[1]);
        block->totals[v] = choose(is_live, total, block->totals[v]);
        block->maxima[v] = max;
        for (size_t p = 0; lanes_unequal(to_floats(is_live), splat(-1)) && p < TILE_POSITIONS; p++)
            scores[p][v] = choose(is_live, scores[p][v], splat(0));
    }
}

__attribute__((noinline)) static void add_block_values(const Tile *tile, QueryBlock *block,
                                                       const Across *weights, const Across shrinks,
                                                       const Ints *is_hidden) {
    size_t size = tile->problem->value_size;

    for (size_t i = 0; i < size; i += BLOCK_ROWS) {
        Across sums[BLOCK_ROWS], *own = block->sums + i;

        UNROLLED_FOR (row, BLOCK_ROWS)
            UNROLLED_FOR (v, BLOCK_VECTORS)
                sums[row][v] = own[row][v] * shrinks[v];
        add_block_products(sums, tile->values + i, 1, size + TILE_PADDING, weights, TILE_POSITIONS);
        UNROLLED_FOR (row, BLOCK_ROWS)
            UNROLLED_FOR (v, BLOCK_VECTORS)
                own[row][v] = choose(is_hidden[v], own[row][v], sums[row][v]);
    }
}

static void attend_to_tile(const Tile *tile, QueryBlock *block, Masking masking) {
    Across scores[TILE_POSITIONS], shrinks;
    Ints is_hidden[BLOCK_VECTORS] = {0};

    score_block(tile, block, scores);
    for (size_t p = 0; tile->problem->soft_cap != 0 && p < tile->n; p++)
        UNROLLED_FOR (v, BLOCK_VECTORS)
            scores[p][v] = cap_softly(scores[p][v], tile->problem->soft_cap);
    if (masking == MASK_MIXED)
        add_mask(tile, block, scores, is_hidden);
    for (size_t p = tile->n; p < TILE_POSITIONS; p++)
        UNROLLED_FOR (v, BLOCK_VECTORS)
            scores[p][v] = splat(-INFINITY);
    weigh_block(block, scores, shrinks);
    add_block_values(tile, block, scores, shrinks, is_hidden);
}

static void begin_block(const Tile *tile, QueryBlock *block, uint32_t first_query) {
    const Attention *problem = tile->problem;
    const float *queries[BLOCK_QUERIES];

    for (uint32_t lane = 0; lane < BLOCK_QUERIES; lane++) {
        uint32_t query = first_query + MIN(lane, block->n - 1);

        block->tokens[lane] = query / problem->group;
        block->heads[lane] = (uint32_t)tile->group * problem->group + query % problem->group;
        queries[lane] = (const float *)view_row(problem->queries, block->tokens[lane], block->heads[lane],
                                                tile->sequence);
    }
    for (int v = 0; v < BLOCK_VECTORS; v++) {
        block->maxima[v] = splat(-INFINITY);
        for (size_t at = 0; at < problem->key_size; at += LANES) {
            Floats square[LANES];

            UNROLLED_FOR (lane, LANES)
                square[lane] = load_floats(queries[v * LANES + lane] + at);
            transpose_floats(square);
            UNROLLED_FOR (i, LANES)
                block->queries[at + i][v] = square[i];
        }
    }
    memset(block->sums, 0, problem->value_size * sizeof(Across));
}

/* Lanes that repeat a query write the same values again. */
static void finish_block(const AttentionWork *work, const Tile *tile, const QueryBlock *block) {
    const Attention *problem = tile->problem;
    float *outputs[BLOCK_QUERIES];

    for (uint32_t lane = 0; lane < BLOCK_QUERIES; lane++)
        outputs[lane] = output_of(problem, tile->sequence, block->tokens[lane], block->heads[lane]);
    for (int v = 0; v < BLOCK_VECTORS; v++)
        for (size_t at = 0; at < problem->value_size; at += LANES) {
            Floats square[LANES];

            UNROLLED_FOR (i, LANES)
                square[i] = block->sums[at + i][v];
            transpose_floats(square);
            UNROLLED_FOR (lane, LANES)
                store_floats(outputs[v * LANES + lane] + at, square[lane]);
        }
    for (uint32_t lane = 0; lane < block->n; lane++)
        finish_head(work, block->heads[lane],
                    (Softmax){((const float *)block->maxima)[lane], ((const float *)block->totals)[lane]},
                    outputs[lane]);
}

static void attend_by_tiles(const AttentionWork *work, uint32_t chunk, float *scratch) {
    const Attention *problem = &work->problem;
    uint32_t n_groups = problem->n_heads / problem->group, first = chunk % work->n_parts * work->chunk_size;
    uint32_t end = MIN(first + work->chunk_size, problem->n_tokens * problem->group);
    Tile tile = {problem, chunk / work->n_parts / n_groups, chunk / work->n_parts % n_groups, .keys = scratch,
                 .values = scratch + TILE_POSITIONS * ((size_t)problem->key_size + TILE_PADDING)};
    Across *room = (Across *)(tile.values + TILE_POSITIONS * ((size_t)problem->value_size + TILE_PADDING));
    QueryBlock blocks[MOST_BLOCKS], *last = blocks;

    for (; first < end; first += BLOCK_QUERIES, room += problem->key_size + problem->value_size) {
        *last =
            (QueryBlock){MIN(BLOCK_QUERIES, end - first), .queries = room, .sums = room + problem->key_size};
        begin_block(&tile, last++, first);
    }
    for (; tile.first < problem->n_positions; tile.first += TILE_POSITIONS) {
        bool is_widened = false;

        tile.n = MIN(TILE_POSITIONS, problem->n_positions - tile.first);
        for (QueryBlock *block = blocks; block < last; block++) {
            Masking masking = classify(&tile, block->tokens[0], block->tokens[block->n - 1]);

            if (masking == MASK_ALL)
                continue;
            if (!is_widened) {
                widen_rows(&tile, problem->keys, problem->key_size, tile.keys);
                widen_rows(&tile, problem->values, problem->value_size, tile.values);
            }
            is_widened = true;
            attend_to_tile(&tile, block, masking);
        }
    }
    for (const QueryBlock *block = blocks; block < last; block++)
        finish_block(work, &tile, block);
}
