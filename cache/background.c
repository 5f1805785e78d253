#include "cache/background.h"

#include <stdlib.h>

static Listing *errand_listing(const Model *model, const Errand *errand, size_t i) {
    return &model->listings[errand->order ? errand->order[i] : i];
}

size_t errand_begin(Cache *cache, Model *model, ErrandKind kind, const uint32_t *experts, size_t n_experts) {
    Errand errand = {.order = malloc(model->n_slices * sizeof(uint32_t))};
    uint64_t taken = cache->store.pinned_blocks;
    const Listing *listing;
    size_t n_fitting = 0;

    if (!errand.order)
        return SIZE_MAX;
    for (; n_fitting < n_experts; n_fitting++) {
        size_t n = errand.n;

        for (uint32_t part = 0; (listing = model_expert_part(model, experts[n_fitting], part)); part++) {
            taken += listing->slice->n_pins ? 0 : slice_block_size(listing->slice);
            errand.order[n++] = (uint32_t)(listing - model->listings);
        }
        if (taken > cache->budget)
            break;
        errand.n = n;
    }
    free(model->errands[kind].order);
    model->errands[kind] = errand;
    return n_fitting;
}

void errand_fetch_pins(Model *model) {
    model->errands[ERRAND_PINS] = (Errand){.n = model->n_slices};
}

void errands_cancel(Model *model) {
    for (ErrandKind kind = ERRAND_LOAD; kind < N_ERRANDS; kind++)
        model->errands[kind].cursor = model->errands[kind].n;
}

static bool is_wanted(ErrandKind kind, const Listing *listing) {
    if (kind == ERRAND_PINS)
        return listing->pinned;
    return kind != ERRAND_PRELOAD || listing->model->visited[listing->group];
}

uint64_t errands_pending_bytes(const Model *model) {
    uint64_t bytes = 0;

    for (ErrandKind kind = ERRAND_PINS; kind <= ERRAND_LOAD; kind++) {
        const Errand *errand = &model->errands[kind];

        for (size_t i = 0; i < errand->n; i++) {
            const Listing *listing = errand_listing(model, errand, i);
            SliceState state = listing->slice->state;

            if (is_wanted(kind, listing) &&
                (state == SLICE_LOADING || (state == SLICE_ABSENT && i >= errand->cursor)))
                bytes += listing->slice->length;
        }
    }
    return bytes;
}

static bool has_work(const Model *model, ErrandKind kind) {
    return !LIST_EMPTY(&model->tenants) && model->errands[kind].cursor < model->errands[kind].n;
}

bool errands_wait(const Cache *cache, ErrandKind least_pressing) {
    const Model *model;

    TAILQ_FOREACH (model, &cache->store.models, link)
        for (ErrandKind kind = ERRAND_PINS; kind <= least_pressing; kind++)
            if (has_work(model, kind))
                return true;
    return false;
}

static bool all_in_use_fit(const Cache *cache) {
    uint64_t bytes = 0;
    const Model *model;

    TAILQ_FOREACH (model, &cache->store.models, link)
        bytes += LIST_EMPTY(&model->tenants) ? 0 : model->block_bytes;
    return bytes <= cache->budget;
}

static Listing *next_absent(Model *model, ErrandKind kind) {
    for (Errand *errand = &model->errands[kind]; errand->cursor < errand->n; errand->cursor++) {
        Listing *listing = errand_listing(model, errand, errand->cursor);

        if (listing->slice->state == SLICE_ABSENT && is_wanted(kind, listing))
            return listing;
    }
    return NULL;
}

static bool start_read(Cache *cache, Model *model, ErrandKind kind, CacheRead *ret) {
    Errand *errand = &model->errands[kind];
    bool asked_for = kind <= ERRAND_LOAD, growing = cache_is_growing(cache);

    if (kind == ERRAND_PRELOAD && !all_in_use_fit(cache))
        errand->cursor = errand->n;

    Listing *listing = next_absent(model, kind);
    if (!listing)
        return false;
    if (store_place(&cache->store, listing->slice,
                    growing     ? EVICT_NOTHING
                    : asked_for ? EVICT_UNWANTED
                                : EVICT_ABANDONED)) {
        errand->cursor++;
        *ret = (CacheRead){
            .slice = listing->slice, .tenant = LIST_FIRST(&model->tenants), .file = listing->file};
        return true;
    }

    bool may_ever_fit = listing->slice->n_pins ||
                        slice_block_size(listing->slice) + cache->store.pinned_blocks <= cache->budget;
    if (growing || (asked_for && may_ever_fit))
        cache->short_of_room = true;
    else
        errand->cursor = errand->n;
    return false;
}

bool errands_next_read(Cache *cache, ErrandKind least_pressing, CacheRead *ret) {
    Model *model;

    for (ErrandKind kind = ERRAND_PINS; kind <= least_pressing; kind++)
        TAILQ_FOREACH (model, &cache->store.models, link)
            if (!cache->short_of_room && has_work(model, kind) && start_read(cache, model, kind, ret))
                return true;
    return false;
}
