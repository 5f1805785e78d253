/* What one stream of inference has seen of each group of experts. With a GPU, a graph holds only one layer,
 * so the next is known only from earlier tokens. */
#pragma once

#include "client/llama/prefetch/router.h"
#include "proto/bounds.h"

#define MOST_RANKS 16

/* Of recent guesses at experts that were not resident, as those are the harder ones. */
typedef struct {
    float n_right, n_made;
} Precision;

typedef struct {
    uint32_t group;
    uint32_t n_parts, parts[MAX_PARTS]; /* those that the CPU computes, in order; none until it is seen */
    bool is_searched;                   /* for its router */
    Router router;
    uint32_t top_k;
    Precision by_rank[MOST_RANKS];
} Layer;

typedef struct {
    Layer *by_group;
    uint32_t n_groups;
} Layers;

/* The next group that the CPU computes, or NULL. */
static inline Layer *layers_after(const Layers *layers, uint32_t group) {
    while (++group < layers->n_groups)
        if (layers->by_group[group].n_parts)
            return &layers->by_group[group];
    return NULL;
}
