#include "client/routing/scores.h"

#include <stdbool.h>

#include "base/macros.h"

void scores_softmax(float *scores, uint32_t n_scores) {
    float most = -INFINITY, sum = 0;

    for (uint32_t i = 0; i < n_scores; i++)
        most = MAX(most, scores[i]);
    for (uint32_t i = 0; i < n_scores; i++)
        sum += scores[i] = expf(scores[i] - most);
    for (uint32_t i = 0; i < n_scores; i++)
        scores[i] /= sum;
}

uint32_t scores_list_best(const float *scores, uint32_t n_scores, uint32_t n, uint32_t *ret) {
    uint32_t n_listed = 0;

    for (uint32_t i = 0; n && i < n_scores; i++) {
        if (!isfinite(scores[i]) || (n_listed == n && scores[i] <= scores[ret[n - 1]]))
            continue;

        uint32_t at = n_listed < n ? n_listed++ : n - 1;
        for (; at && scores[ret[at - 1]] < scores[i]; at--)
            ret[at] = ret[at - 1];
        ret[at] = i;
    }
    return n_listed;
}

void scores_keep_best_groups(float *scores, uint32_t n_scores, uint32_t n_groups, uint32_t n_kept) {
    uint32_t size = n_scores / n_groups, best[MOST_EXPERT_GROUPS];
    float sums[MOST_EXPERT_GROUPS] = {0};
    bool is_kept[MOST_EXPERT_GROUPS] = {0};

    for (uint32_t group = 0; group < n_groups; group++) {
        const float *own = scores + (size_t)group * size;

        for (uint32_t i = scores_list_best(own, size, 2, best); i-- > 0;)
            sums[group] += own[best[i]];
    }
    for (uint32_t i = scores_list_best(sums, n_groups, MIN(n_kept, n_groups), best); i-- > 0;)
        is_kept[best[i]] = true;
    for (uint32_t i = 0; i < size * n_groups; i++)
        scores[i] = is_kept[i / size] ? scores[i] : -INFINITY;
}
