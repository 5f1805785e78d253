#include "client/llama/compute/routing.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"

static uint32_t id_at(const Tensor *ids, uint32_t token, uint32_t choice) {
    return *(const uint32_t *)((const char *)ids->data + token * ids->nb[1] + choice * ids->nb[0]);
}

int routing_read(Routing *routing, const Tensor *ids, uint32_t n_all_experts) {
    uint32_t n_used = routing->n_used = (uint32_t)ids->ne[0],
             n_tokens = routing->n_tokens = (uint32_t)ids->ne[1];
    size_t n = n_all_experts;
    uint32_t *by_expert =
        scratch_reserve(&routing->memory, (4 * n + (size_t)n_used * n_tokens) * sizeof(uint32_t));

    if (!by_expert)
        return fail_no_memory();
    routing->experts = by_expert + n;
    routing->n_rows = by_expert + 2 * n;
    routing->first_row = by_expert + 3 * n;
    routing->rows = by_expert + 4 * n;

    routing->n_skipped = 0;
    memset(by_expert, 0, n * sizeof(uint32_t));
    for (uint32_t token = 0; token < n_tokens; token++)
        for (uint32_t choice = 0; choice < n_used; choice++) {
            uint32_t expert = id_at(ids, token, choice);

            if (expert == (uint32_t)SKIPPED_EXPERT)
                routing->n_skipped++;
            else if (expert >= n_all_experts)
                return fail(ERANGE, "the router chose expert %d of %u", (int)expert, n_all_experts);
            else
                by_expert[expert]++;
        }

    /* Each expert's count becomes the place of its next row. */
    routing->n_experts = routing->most_rows = 0;
    for (uint32_t expert = 0, place = 0; expert < n_all_experts; expert++) {
        uint32_t count = by_expert[expert];

        if (!count)
            continue;
        routing->experts[routing->n_experts] = expert;
        routing->n_rows[routing->n_experts] = count;
        routing->first_row[routing->n_experts++] = by_expert[expert] = place;
        routing->most_rows = MAX(routing->most_rows, count);
        place += count;
    }
    for (uint32_t token = 0, skipped = 0; token < n_tokens; token++)
        for (uint32_t choice = 0; choice < n_used; choice++) {
            uint32_t expert = id_at(ids, token, choice);
            uint32_t place = expert < n_all_experts ? by_expert[expert]++ : n_tokens * n_used - ++skipped;

            routing->rows[place] = token * n_used + choice;
        }
    return 0;
}
