/* Made-up models and clients for the real cache. */
#pragma once

#include <stdlib.h>

#include "cache/cache.h"
#include "tests/unit/random.h"

/* Each tensor has slices of one length, from `least_bytes` to `least_bytes + spread`. Models of one `inode`
 * and one shape of tensor share their slices. */
static inline Model *fixture_add_model(Cache *cache, uint64_t inode, uint32_t n_groups, uint32_t n_experts,
                                       uint32_t n_parts, uint32_t least_bytes, uint32_t spread) {
    size_t n_slices = (size_t)n_groups * n_experts * n_parts;
    Catalog catalog = {&(FileIdentity){.id = inode},
                       calloc(n_groups, sizeof(Group)),
                       calloc(n_slices, sizeof(Extent)),
                       1,
                       n_groups,
                       n_slices};
    uint64_t seed = inode, offset = 32;
    uint32_t length = 0;

    if (!catalog.groups || !catalog.extents)
        abort();
    for (uint32_t g = 0; g < n_groups; g++)
        catalog.groups[g] = (Group){.layer = g, .n_experts = n_experts, .n_parts = n_parts};
    groups_number(catalog.groups, n_groups);
    for (size_t i = 0; i < n_slices; offset += length) {
        if (i % n_experts == 0)
            length = least_bytes + random_below(&seed, 5) * spread / 4;
        catalog.extents[i++] = (Extent){offset, length};
    }

    Model *model = store_add_model(&cache->store, &catalog, calloc(n_slices, sizeof(DirectoryEntry)));
    free(catalog.groups);
    free(catalog.extents);
    return model;
}

static inline void fixture_remove_model(Cache *cache, Model *model) {
    DirectoryEntry *directory = model->directory;

    store_remove_model(&cache->store, model);
    free(directory);
}

static inline Step fixture_random_step(const Model *model, uint32_t group, uint32_t top_k, uint32_t *experts,
                                       uint64_t *seed) {
    static const uint32_t parts[] = {0, 1, 2};
    Step step = {group, 1, experts, parts, .n_parts = model->groups[group].n_parts};

    while (step.n_experts < top_k) {
        uint32_t expert = experts[step.n_experts] = random_below(seed, model->groups[group].n_experts);
        size_t first = 0;

        while (experts[first] != expert)
            first++;
        step.n_experts += first == step.n_experts;
    }
    return step;
}

/* A whole request, with reads that finish at once. The arena must hold a stage of it. */
static inline void fixture_serve(Cache *cache, CacheClient *client, const Step *step) {
    cache_client_observe(cache, client, step);
    request_begin(cache, client, step);
    for (size_t stage = 0; stage < step->n_parts; stage++) {
        request_advance(&client->request, stage, NULL, 0);
        for (CacheRead read; cache_next_read(cache, HOLD_RESERVATION, &read);)
            cache_read_done(cache, &read, 0);
    }
    request_end(cache, client);
}
