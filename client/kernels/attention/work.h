/* An attention node's division into pieces, and what each instruction set provides to compute them. */
#pragma once

#include "client/kernels/attention/problem.h"

/* A piece of rows has so many heads at most, and a piece of tiles so many queries. */
#define MOST_PIECE_HEADS 32
#define MOST_PIECE_QUERIES 128
#define TILE_POSITIONS 64
/* With this between them, the rows of a tile do not all compete for a few sets of the cache. */
#define TILE_PADDING 16

/* What is known of a head's softmax after some positions. */
typedef struct {
    float max, sum;
} Softmax;

typedef struct {
    Attention problem;
    AttentionChain chain;
    uint32_t piece_size; /* in heads, or for tiles in the queries of one group */
    uint32_t n_parts;    /* So many pieces cover a token's heads, or a group's queries. */
    uint32_t n_chunks, n_pieces;
    size_t scratch_floats; /* for each thread */

    /* A split leaves these for the merge, by head and chunk. */
    float *chunk_values;
    Softmax *chunk_softmaxes;
} AttentionWork;

typedef struct {
    uint32_t block_queries; /* A piece of tiles has a multiple of this. */
    void (*attend)(const AttentionWork *work, uint32_t piece, float *scratch);
    void (*merge)(const AttentionWork *work, uint32_t head);
    void (*exp)(const float *from, float *to, size_t n); /* It is here for its test. */
} AttentionPath;

extern const AttentionPath attention_avx2, attention_avx512;
