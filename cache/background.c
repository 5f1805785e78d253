#include "cache/background.h"

#include <stdlib.h>

static SliceRef *background_ref(const Model *model, const Background *background, size_t i) {
    return &model->refs[background->order ? background->order[i] : i];
}

size_t background_begin(Cache *cache, Model *model, BackgroundKind kind, const uint32_t *experts,
                        size_t n_experts) {
    Background background = {.order = malloc(model->n_slices * sizeof(uint32_t))};
    uint64_t taken = cache->store.pinned_blocks;
    const SliceRef *ref;
    size_t n_fitting = 0;

    if (!background.order)
        return SIZE_MAX;
    for (; n_fitting < n_experts; n_fitting++) {
        size_t n = background.n;

        for (uint32_t part = 0; (ref = model_expert_part(model, experts[n_fitting], part)); part++) {
            taken += ref->slice->n_pins ? 0 : slice_block_size(ref->slice);
            background.order[n++] = (uint32_t)(ref - model->refs);
        }
        if (taken > cache->budget)
            break;
        background.n = n;
    }
    free(model->background[kind].order);
    model->background[kind] = background;
    return n_fitting;
}

void background_fetch_pins(Model *model) {
    model->background[BACKGROUND_PINS] = (Background){.n = model->n_slices};
}

void background_cancel(Model *model) {
    for (BackgroundKind kind = BACKGROUND_LOAD; kind < N_BACKGROUND_KINDS; kind++)
        model->background[kind].cursor = model->background[kind].n;
}

static bool is_wanted(BackgroundKind kind, const SliceRef *ref) {
    if (kind == BACKGROUND_PINS)
        return ref->pinned;
    return kind != BACKGROUND_PRELOAD || ref->model->visited[ref->group];
}

uint64_t background_pending_bytes(const Model *model) {
    uint64_t bytes = 0;

    for (BackgroundKind kind = BACKGROUND_PINS; kind <= BACKGROUND_LOAD; kind++) {
        const Background *background = &model->background[kind];

        for (size_t i = 0; i < background->n; i++) {
            const SliceRef *ref = background_ref(model, background, i);
            SliceState state = ref->slice->state;

            if (is_wanted(kind, ref) &&
                (state == SLICE_LOADING || (state == SLICE_ABSENT && i >= background->cursor)))
                bytes += ref->slice->length;
        }
    }
    return bytes;
}

static bool has_work(const Model *model, BackgroundKind kind) {
    return !LIST_EMPTY(&model->clients) && model->background[kind].cursor < model->background[kind].n;
}

bool background_wait(const Cache *cache, BackgroundKind least_pressing) {
    const Model *model;

    TAILQ_FOREACH (model, &cache->store.models, link)
        for (BackgroundKind kind = BACKGROUND_PINS; kind <= least_pressing; kind++)
            if (has_work(model, kind))
                return true;
    return false;
}

static bool all_in_use_fit(const Cache *cache) {
    uint64_t bytes = 0;
    const Model *model;

    TAILQ_FOREACH (model, &cache->store.models, link)
        bytes += LIST_EMPTY(&model->clients) ? 0 : model->block_bytes;
    return bytes <= cache->budget;
}

static SliceRef *next_absent(Model *model, BackgroundKind kind) {
    for (Background *background = &model->background[kind]; background->cursor < background->n;
         background->cursor++) {
        SliceRef *ref = background_ref(model, background, background->cursor);

        if (ref->slice->state == SLICE_ABSENT && is_wanted(kind, ref))
            return ref;
    }
    return NULL;
}

static bool start_read(Cache *cache, Model *model, BackgroundKind kind, CacheRead *ret) {
    Background *background = &model->background[kind];
    bool asked_for = kind <= BACKGROUND_LOAD, growing = cache_is_growing(cache);

    if (kind == BACKGROUND_PRELOAD && !all_in_use_fit(cache))
        background->cursor = background->n;

    SliceRef *ref = next_absent(model, kind);
    if (!ref)
        return false;
    if (store_place(&cache->store, ref->slice,
                    growing     ? EVICT_NOTHING
                    : asked_for ? EVICT_UNWANTED
                                : EVICT_ABANDONED)) {
        background->cursor++;
        *ret = (CacheRead){.slice = ref->slice, .client = LIST_FIRST(&model->clients), .file = ref->file};
        return true;
    }

    bool may_ever_fit =
        ref->slice->n_pins || slice_block_size(ref->slice) + cache->store.pinned_blocks <= cache->budget;
    if (growing || (asked_for && may_ever_fit))
        cache->short_of_room = true;
    else
        background->cursor = background->n;
    return false;
}

bool background_next_read(Cache *cache, BackgroundKind least_pressing, CacheRead *ret) {
    Model *model;

    for (BackgroundKind kind = BACKGROUND_PINS; kind <= least_pressing; kind++)
        TAILQ_FOREACH (model, &cache->store.models, link)
            if (!cache->short_of_room && has_work(model, kind) && start_read(cache, model, kind, ret))
                return true;
    return false;
}
