/* Router lookahead: while a layer's experts are computed, the next layer's likely ones are read.
 *
 * A layer changes its input only a little, so the next router, applied to this layer's input, mostly chooses
 * what it will really choose. Each guess is checked against the real choice, and the results are kept by
 * layer and by rank, which is the guess's place in the router's order. Only ranks that have been right lately
 * are read. A guess never changes what is computed. Each session has its own lookahead. */
#pragma once

#include "base/array.h"
#include "client/lib/include/expertd.h"
#include "client/llama/prefetch/router.h"
#include "proto/batch_sizes.h"
#include "proto/bounds.h"

/* Most models choose at most half as many experts for a token. Any further ones are not guessed. */
#define MOST_RANKS 16

/* Of recent guesses at experts that were not resident, as those are the harder ones. */
typedef struct {
    float n_right, n_made;
} Precision;

/* With a GPU, a graph holds only one layer, so the next is known only from earlier tokens. */
typedef struct {
    uint32_t group;
    uint32_t n_parts, parts[MAX_PARTS]; /* those that the CPU computes, in order; none until it is seen */
    bool is_searched;                   /* for its router */
    Router router;
    uint32_t top_k;
    Precision by_rank[MOST_RANKS];
} LayerRecord;

typedef struct {
    uint32_t expert, rank;
    bool was_absent;
} Guess;

/* It starts zeroed, but for `layers` and `n_groups`. */
typedef struct {
    LayerRecord *layers; /* by group */
    uint32_t n_groups, n_searched, n_routers;
    Precision by_rank[MOST_RANKS]; /* of all layers */
    float demand;                  /* slices that a token has had to have read, lately */
    uint64_t n_tokens, n_asked, counted;
    uint32_t last_group;
    bool is_on; /* for this token */

    /* The guess in hand. */
    LayerRecord *layer;
    Guess guesses[MOST_SMALL_BATCH_TOKENS * MOST_RANKS];
    uint32_t n_guesses;
    const CpuTraits *traits;
    uint32_t n_rows, experts_per_chunk;
    size_t input_size;
    Scratch inputs, scores;
} Lookahead;

/* The next group that the CPU computes, or NULL. */
LayerRecord *lookahead_layer_after(const Lookahead *lookahead, uint32_t group);

/* False if $EXPERTD_LOOKAHEAD turns it off. */
bool lookahead_is_enabled(void);
/* Whether this ggml can multiply the router with `input`, the second source of a MUL_MAT_ID. */
bool lookahead_can_apply(const Ggml *ggml, const Router *router, const Tensor *input);

/* Learns from a real decision, after expertd_acquire(). */
void lookahead_observe(Lookahead *lookahead, const expertd_client *client, const expertd_request *decision);

/* Prepares a guess for the layer after `group`. Returns how many chunks lookahead_score() must do, on any
 * threads, before lookahead_send(). That is 0 if no guess would pay. */
uint32_t lookahead_begin(Lookahead *lookahead, const Ggml *ggml, uint32_t group, const Tensor *input);
void lookahead_score(const Lookahead *lookahead, uint32_t chunk);
void lookahead_send(Lookahead *lookahead, expertd_model *model);

void lookahead_deinit(Lookahead *lookahead);
