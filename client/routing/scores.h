/* The arithmetic by which routers get from a score for each expert to their choice. */
#pragma once

#include <math.h>
#include <stdint.h>

/* It bounds arrays on the stack. DeepSeek V3 has 8 groups. */
#define MOST_EXPERT_GROUPS 64

static inline float sigmoid(float score) {
    return 1 / (1 + expf(-score));
}

void scores_softmax(float *scores, uint32_t n_scores);
/* Gives minus infinity to the experts outside the best groups. A group counts by the sum of its two best. */
void scores_keep_best_groups(float *scores, uint32_t n_scores, uint32_t n_groups, uint32_t n_kept);
/* Lists the indices of the `n` highest finite scores, from the highest down, and returns their number. */
uint32_t scores_list_best(const float *scores, uint32_t n_scores, uint32_t n, uint32_t *ret);
