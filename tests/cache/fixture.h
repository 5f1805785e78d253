/* Made-up models and clients for the real cache. */
#pragma once

#include <stdlib.h>

#include "base/macros.h"
#include "cache/cache.h"
#include "tests/support/random.h"

/* Each tensor has slices of one length, from `least_bytes` to `least_bytes + spread`. */
typedef struct {
    uint32_t n_groups, n_experts, n_parts;
    uint32_t least_bytes, spread;
} FakeShape;

/* It is freed when the cache has finished removing it. */
typedef struct {
    Model *cached;
    Layout layout;
    uint64_t file;
    DirectoryEntry directory[];
} FakeModel;

/* Tiny arenas have pages of this size, so that they too have many. */
#define FIXTURE_HUGE_PAGE (2 * MIB)
#define FIXTURE_SMALL_PAGE (4 * READ_UNIT)

/* A device that takes any slice in one piece. */
static const ReadLimits fixture_device = {.window = 64 * MIB, .piece = 16 * MIB};

static inline void fixture_free_model(void *model) {
    layout_deinit(&((FakeModel *)model)->layout);
    free(model);
}

static inline Cache *fixture_cache(uint64_t size, char *arena) {
    Cache *cache = cache_new(size, size < 64 * MIB ? FIXTURE_SMALL_PAGE : FIXTURE_HUGE_PAGE, arena,
                             (CacheHooks){free, fixture_free_model});

    if (!cache)
        abort();
    cache_commit_all(cache);
    return cache;
}

/* Models of one `file` and one shape of tensor share their slices. */
static inline FakeModel *fixture_model(Cache *cache, uint64_t file, FakeShape shape) {
    size_t n_slices = (size_t)shape.n_groups * shape.n_experts * shape.n_parts;
    FakeModel *model = calloc(1, sizeof(*model) + n_slices * sizeof(DirectoryEntry));
    Layout layout = {calloc(shape.n_groups, sizeof(Group)),
                     calloc(n_slices, sizeof(Extent)),
                     calloc(1, sizeof(bool)),
                     shape.n_groups,
                     n_slices,
                     1};
    uint64_t seed = file, offset = 32;
    uint32_t length = 0;

    if (!model || !layout.groups || !layout.extents || !layout.in_memory)
        abort();
    for (uint32_t g = 0; g < shape.n_groups; g++)
        layout.groups[g] = (Group){.layer = g, .n_experts = shape.n_experts, .n_parts = shape.n_parts};
    groups_number(layout.groups, shape.n_groups);
    for (size_t i = 0; i < n_slices; offset += length) {
        if (i % shape.n_experts == 0)
            length = shape.least_bytes + random_below(&seed, 5) * shape.spread / 4;
        layout.extents[i++] = (Extent){offset, length};
    }
    model->layout = layout;
    model->file = file;
    if (!layout_complete(&model->layout))
        abort();
    model->cached = cache_model_new(cache, &model->layout, &file, model->directory, model);
    return model;
}

/* The client's userdata is the model. */
static inline CacheClient *fixture_client(FakeModel *model, const ReadLimits *device) {
    return cache_client_new(model->cached, &device, model);
}

static inline Step fixture_step(const FakeModel *model, uint32_t group, const uint32_t *experts, size_t n) {
    static const uint32_t parts[] = {0, 1, 2};

    return (Step){group, 1, experts, parts, .n_experts = n, .n_parts = model->layout.groups[group].n_parts};
}

static inline Step fixture_random_step(const FakeModel *model, uint32_t group, uint32_t top_k,
                                       uint32_t *experts, uint64_t *seed) {
    for (size_t n = 0; n < top_k;) {
        uint32_t expert = experts[n] = random_below(seed, model->layout.groups[group].n_experts);
        size_t first = 0;

        while (experts[first] != expert)
            first++;
        n += first == n;
    }
    return fixture_step(model, group, experts, top_k);
}

/* Lets the cache do all that it can, with reads that finish at once. Returns the number of turns. */
static inline size_t fixture_settle(Cache *cache) {
    size_t n_turns = 0;

    for (bool has_read = true; has_read || cache_needs(cache).another_turn; n_turns++) {
        cache_work(cache);
        has_read = false;
        for (PageRange range; cache_next_release(cache, &range);)
            cache_pages_done(cache, &range, false);
        for (CacheRead read; cache_next_read(cache, 0, &read); has_read = true)
            cache_read_done(cache, &read, 0, 0);
    }
    return n_turns;
}

/* A whole request. The arena must hold a stage of it. */
static inline void fixture_serve(Cache *cache, CacheClient *client, const Step *step) {
    cache_client_observe(client, step);
    cache_request_begin(client, step);
    for (size_t stage = 0; stage < step->n_parts; stage++) {
        cache_request_advance(client, stage, NULL, 0);
        fixture_settle(cache);
    }
    cache_request_end(client);
}
