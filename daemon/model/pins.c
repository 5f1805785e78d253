#include "daemon/model/pins.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/size.h"
#include "cache/background.h"
#include "cache/compaction.h"
#include "daemon/model/state_files.h"

static bool is_pinned(const Model *model, uint32_t expert) {
    return model_expert_part(model, expert, 0)->pinned;
}

static uint64_t expert_blocks(const Model *model, uint32_t expert) {
    const SliceRef *ref;
    uint64_t bytes = 0;

    for (uint32_t part = 0; (ref = model_expert_part(model, expert, part)); part++)
        bytes += slice_block_size(ref->slice);
    return bytes;
}

static void pin_expert(Cache *cache, Model *model, uint32_t expert, bool pinned) {
    SliceRef *ref;

    for (uint32_t part = 0; (ref = model_expert_part(model, expert, part)); part++)
        store_pin(&cache->store, ref, pinned);
}

size_t pins_apply(Cache *cache, Model *model) {
    const ModelState *state = model_record(model)->state;
    uint64_t limit = compaction_pin_limit(cache, cache->budget);
    size_t n_left_out = 0;

    if (!state->pin_sets)
        return 0;
    for (uint32_t expert = 0; expert < state->n_experts; expert++)
        if (!model_state_pins(state, expert))
            pin_expert(cache, model, expert, false);
    for (uint32_t expert = 0; expert < state->n_experts; expert++) {
        if (!model_state_pins(state, expert) || is_pinned(model, expert))
            continue;
        if (cache->store.pinned_blocks + expert_blocks(model, expert) <= limit)
            pin_expert(cache, model, expert, true);
        else
            n_left_out++;
    }
    background_fetch_pins(model);
    return n_left_out;
}

/* The model that was named goes first, in case copies of it share the state. */
static void commit(Cache *cache, Model *named) {
    ModelState *state = model_record(named)->state;
    Model *model;

    pins_apply(cache, named);
    TAILQ_FOREACH (model, &cache->store.models, link)
        if (model != named && model_record(model)->state == state)
            pins_apply(cache, model);
    state->changed[STATE_PINS] = true;
    model_state_save(state);
}

/* What pins would take if the cache held all that the model's state wants. */
static uint64_t blocks_wanted(const Cache *cache, const Model *model) {
    const ModelState *state = model_record(model)->state;
    uint64_t added = 0, removed = 0;

    for (uint32_t expert = 0; expert < state->n_experts; expert++)
        if (model_state_pins(state, expert) != is_pinned(model, expert))
            *(is_pinned(model, expert) ? &removed : &added) += expert_blocks(model, expert);
    return cache->store.pinned_blocks + added - MIN(removed, cache->store.pinned_blocks);
}

int pins_add(Cache *cache, Model *model, uid_t uid, const Wire__Pin *message, Wire__Done *ret) {
    ModelState *state = model_record(model)->state;
    PinSet *set = model_state_pin_set(state, uid);
    bool *before = malloc(state->n_experts);
    char *path = strdup(message->path);

    if (!set || !before || !path) {
        free(before);
        free(path);
        return fail_no_memory();
    }
    memcpy(before, set->pinned, state->n_experts);
    if (message->replace)
        memset(set->pinned, 0, state->n_experts);
    for (size_t i = 0; i < message->n_experts; i++) {
        set->pinned[message->experts[i]] = true;
        done_add_expert(ret, model, message->experts[i]);
    }

    uint64_t wanted = blocks_wanted(cache, model), limit = compaction_pin_limit(cache, cache->budget);
    if (wanted > limit)
        memcpy(set->pinned, before, state->n_experts);
    free(before);
    free(wanted > limit ? path : set->path);
    if (wanted > limit)
        return fail(ENOSPC,
                    "pins would take %s, but may take %s of the %s arena: demand reads need the rest (%s is "
                    "pinned now)",
                    size_format(wanted).text, size_format(limit).text, size_format(cache->budget).text,
                    size_format(cache->store.pinned_blocks).text);
    set->path = path;
    commit(cache, model);
    return 0;
}

int pins_remove(Cache *cache, Model *model, uid_t uid, bool admin, const Wire__Pin *message,
                Wire__Done *ret) {
    ModelState *state = model_record(model)->state;
    const PinSet *foreign = NULL;

    for (uint32_t i = 0; i < (message->n_experts ? message->n_experts : state->n_experts); i++) {
        uint32_t expert = message->n_experts ? message->experts[i] : i;
        bool removed = false;

        for (PinSet *set = state->pin_sets; set; set = set->next) {
            if (set->pinned[expert] && !admin && set->uid != uid) {
                foreign = set;
                continue;
            }
            removed |= set->pinned[expert];
            set->pinned[expert] = false;
        }
        if (removed)
            done_add_expert(ret, model, expert);
    }
    if (ret->experts)
        commit(cache, model);
    else if (foreign)
        return fail(EPERM, "those pins are user %u's: only they or an administrator may remove them",
                    (unsigned)foreign->uid);
    return 0;
}

uint64_t pins_resident_bytes(const Model *model) {
    size_t n_slices = model_record(model)->state->pin_sets ? model->n_slices : 0;
    uint64_t bytes = 0;

    for (const SliceRef *ref = model->refs; ref < model->refs + n_slices; ref++)
        if (ref->pinned && ref->slice->state == SLICE_RESIDENT)
            bytes += ref->slice->length;
    return bytes;
}

bool pins_any(const Model *model) {
    const ModelState *state = model_record(model)->state;

    for (uint32_t expert = 0; state->pin_sets && expert < state->n_experts; expert++)
        if (model_state_pins(state, expert))
            return true;
    return false;
}
