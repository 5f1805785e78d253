#include "cache/background.h"

#include <stdlib.h>

#include "base/bitmap.h"
#include "cache/growth.h"
#include "cache/store.h"

#define SLICES_SETTLED_PER_TURN 8192
/* Linking a slice takes about as long as passing over this many. */
#define LINKING_EFFORT 16

static void wake(Model *model) {
    if (!model->is_busy)
        TAILQ_INSERT_TAIL(&model->cache->busy, model, in_busy);
    model->is_busy = true;
}

void background_begin(Model *model, BackgroundKind kind, uint32_t *order, size_t n, uint64_t bytes) {
    Background *job = &model->background[kind];

    background_cancel(model, kind);
    *job = (Background){.order = order, .n = n, .pending_bytes = bytes};
    /* Without the memory, a load may evict some of itself. */
    if (kind == BACKGROUND_LOAD &&
        (job->listed = calloc(bitmap_words(model->layout->n_experts), sizeof(uint64_t))))
        job->search.loading = model;
    for (size_t i = 0; job->listed && i < n; i++)
        bitmap_add(job->listed, order[i]);
    wake(model);
}

void background_cancel(Model *model, BackgroundKind kind) {
    if (model->background[kind].order)
        model->cache->hooks.discard(model->background[kind].order);
    free(model->background[kind].listed);
    model->background[kind] = (Background){0};
}

void background_fetch_pins(Model *model) {
    background_begin(model, BACKGROUND_PINS, NULL, model->pinned_bytes ? model->layout->n_experts : 0, 0);
}

void background_preload_from(Model *model, uint32_t expert) {
    Background *job = &model->background[BACKGROUND_PRELOAD];

    if (!model->cache->preload || model->is_mapped ||
        (background_is_pending(job) && job->next.index < expert))
        return;
    background_begin(model, BACKGROUND_PRELOAD, NULL, model->layout->n_experts, 0);
    job->next = job->settled = (ListPosition){expert};
    job->only_in_use = true;
}

void background_note_use(Model *model, const Step *step) {
    const Group *group = &model->layout->groups[step->group];
    Background *warming = &model->background[BACKGROUND_WARM];
    uint16_t *in_use = &model->parts_in_use[step->group], before = *in_use;

    for (size_t i = 0; i < step->n_parts; i++) {
        uint32_t part = step->parts[i];
        const Extent *first = &model->layout->extents[group->first_slice + (size_t)part * group->n_experts];

        model->bytes_in_use += *in_use >> part & 1 ? 0 : (uint64_t)first->length * group->n_experts;
        *in_use |= (uint16_t)(1U << part);
    }
    if (*in_use == before)
        return;
    background_preload_from(model, group->first_expert);
    if (warming->only_in_use) {
        warming->next = warming->settled = (ListPosition){0};
        warming->started = false;
        wake(model);
    }
}

bool background_is_pending(const Background *job) {
    return job->settled.index < job->n;
}

static uint32_t expert_at(const Background *job, ListPosition position) {
    return job->order ? job->order[position.index] : (uint32_t)position.index;
}

static void step_forward(ListPosition *position, const Group *group) {
    if (++position->part == group->n_parts)
        *position = (ListPosition){position->index + 1};
}

/* Moves `settled` towards `next`, as far as the first slice that is still being read. */
static void settle(Model *model, Background *job, int *effort) {
    while (job->settled.index < job->next.index || job->settled.part < job->next.part) {
        uint32_t expert = expert_at(job, job->settled);
        const Group *group = layout_group_of(model->layout, expert);
        size_t number =
            group->first_slice + job->settled.part * group->n_experts + expert - group->first_expert;
        const Slice *slice = model->refs[number].slice;
        bool is_ours = job->order || bitmap_has(model->pins, expert);

        if (is_ours && slice && slice->state == SLICE_LOADING && slice->n_in_flight)
            return;
        if (--*effort < 0) {
            model->cache->needs.another_turn = true;
            return;
        }
        job->pending_bytes -= MIN(job->pending_bytes, model->layout->extents[number].length);
        step_forward(&job->settled, group);
    }
}

void background_work(Cache *cache) {
    int effort = SLICES_SETTLED_PER_TURN;

    for (Model *model = TAILQ_FIRST(&cache->busy), *next; model; model = next) {
        bool pending = false;

        next = TAILQ_NEXT(model, in_busy);
        for (Background *job = model->background; job < model->background + N_BACKGROUND_KINDS; job++) {
            settle(model, job, &effort);
            pending |= background_is_pending(job);
        }
        model->is_busy = pending && !TAILQ_EMPTY(&model->clients);
        if (!model->is_busy)
            TAILQ_REMOVE(&cache->busy, model, in_busy);
    }
}

static bool is_wanted(const Model *model, BackgroundKind kind, const Group *group, uint32_t expert) {
    const Background *job = &model->background[kind];

    if (kind == BACKGROUND_PINS)
        return bitmap_has(model->pins_applied, expert);
    /* The other parts may be on a GPU. */
    return !job->only_in_use || model->parts_in_use[group - model->layout->groups] >> job->next.part & 1;
}

SliceRef *background_next(Model *model, BackgroundKind kind, int *effort) {
    const Layout *layout = model->layout;
    Background *job = &model->background[kind];

    while (job->next.index < job->n) {
        uint32_t expert = expert_at(job, job->next);
        const Group *group = layout_group_of(layout, expert);
        unsigned present = model->resident_parts[expert] | layout->experts[expert].parts_in_memory;

        if (!(present >> job->next.part & 1) && is_wanted(model, kind, group, expert)) {
            SliceRef *ref = store_link(model, (uint32_t)(group - layout->groups), job->next.part,
                                       expert - group->first_expert);

            if (ref && slice_needs_read(ref->slice) && !(job->started && ref->slice->failed))
                return ref;
            *effort -= LINKING_EFFORT;
        }
        step_forward(&job->next, group);
        job->started = false;
        /* At the job's end there may be no read left to bring on the turn that settles it. */
        if (--*effort < 0 || job->next.index == job->n) {
            model->cache->needs.another_turn = true;
            break;
        }
    }
    return NULL;
}

static bool all_in_use_fit(const Cache *cache) {
    uint64_t blocks = 0;
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link)
        blocks += TAILQ_EMPTY(&model->clients) ? 0 : model->layout->blocks;
    return blocks <= cache->arena_size;
}

static bool is_worth_placing(const Cache *cache, BackgroundKind kind, const Slice *slice) {
    if (slice->n_pins && cache->pinned_placed + slice_block_size(slice) > cache->pin_room)
        return false;
    return store_may_ever_fit(cache, slice) && (kind != BACKGROUND_PRELOAD || all_in_use_fit(cache));
}

bool background_place(Model *model, BackgroundKind kind, Slice *slice) {
    Cache *cache = model->cache;
    bool asked_for = kind <= BACKGROUND_LOAD, growing = cache_may_grow(cache);
    Eviction allowed = growing ? EVICT_NOTHING : asked_for ? EVICT_UNWANTED : EVICT_IDLE;
    Placement placement = is_worth_placing(cache, kind, slice)
                              ? store_place(cache, slice, allowed, &model->background[kind].search)
                              : PLACE_NEVER;

    if (growing && placement != PLACE_NEVER && (placement != PLACED || growth_is_behind(cache)))
        cache_need_memory(cache, asked_for ? MEMORY_AWAITED : MEMORY_WELCOME);
    if (placement == PLACE_STILL_LOOKING)
        cache->needs.another_turn = true;
    else if (placement == PLACE_NEVER || (placement == PLACE_NO_ROOM && !growing && !asked_for))
        background_cancel(model, kind);
    else if (placement == PLACE_NO_ROOM && !growing)
        cache->needs.room = true;
    return placement == PLACED;
}
