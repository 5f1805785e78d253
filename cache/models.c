#include "cache/models.h"

#include <assert.h>
#include <stdlib.h>

#include "base/bitmap.h"
#include "base/macros.h"
#include "cache/background.h"
#include "cache/cache.h"
#include "cache/reclaim.h"
#include "cache/store.h"

#define SLICES_PER_TURN 1024
#define EXPERTS_LEARNT_PER_TURN 65536
#define GROUPS_LEARNT_PER_TURN 1024
/* Pins leave this part of the arena to demand reads, or the policy would have nothing to work with. They
 * also leave so many slices, so that some can be read while others are computed. */
#define DEMAND_SHARE 8
#define DEMAND_SLICES 4

uint64_t groups_number(Group *groups, size_t n_groups) {
    uint64_t n_slices = 0, n_experts = 0;

    for (size_t g = 0; g < n_groups; g++) {
        groups[g].first_slice = (uint32_t)n_slices;
        groups[g].first_expert = (uint32_t)n_experts;
        n_slices += (uint64_t)groups[g].n_experts * groups[g].n_parts;
        n_experts += groups[g].n_experts;
    }
    return n_slices;
}

static void add_slice(Layout *layout, ExpertSize *expert, uint32_t part, const Extent *extent) {
    bool in_memory = layout->in_memory[extent->file];
    uint64_t block = in_memory ? 0 : block_size_of(extent->length);

    expert->bytes += extent->length;
    expert->blocks += block;
    expert->parts_in_memory |= (uint16_t)(in_memory << part);
    layout->bytes += extent->length;
    layout->blocks += block;
    layout->largest_block = MAX(layout->largest_block, block);
}

bool layout_complete(Layout *layout) {
    const Group *last = &layout->groups[layout->n_groups - 1];
    const Extent *extent = layout->extents;

    layout->n_experts = last->first_expert + last->n_experts;
    layout->experts = calloc(layout->n_experts, sizeof(ExpertSize));
    if (!layout->experts)
        return false;
    for (const Group *group = layout->groups; group <= last; group++)
        for (uint32_t part = 0; part < group->n_parts; part++)
            for (uint32_t expert = 0; expert < group->n_experts; expert++)
                add_slice(layout, &layout->experts[group->first_expert + expert], part, extent++);
    return true;
}

void layout_deinit(Layout *layout) {
    free(layout->groups);
    free(layout->extents);
    free(layout->in_memory);
    free(layout->experts);
    *layout = (Layout){0};
}

const Group *layout_group_of(const Layout *layout, uint32_t expert) {
    const Group *group = layout->groups;

    for (size_t n = layout->n_groups; n > 1; n -= n / 2)
        group += group[n / 2].first_expert <= expert ? n / 2 : 0;
    return group;
}

static void model_free(Model *model) {
    Cache *cache = model->cache;

    for (size_t i = 0; model->files && i < model->layout->n_files && model->files[i]; i++)
        store_unref_file(cache, model->files[i]);
    cache->hooks.discard(model->refs);
    cache->hooks.discard(model->resident_parts);
    cache->hooks.discard(model->prior);
    free(model->pins);
    free(model->parts_in_use);
    free(model->files);
    free(model);
}

Model *cache_model_new(Cache *cache, const Layout *layout, const uint64_t *file_ids,
                       DirectoryEntry *directory, void *userdata) {
    Model *model = malloc(sizeof(*model));
    size_t words = bitmap_words(layout->n_experts);

    if (!model)
        return NULL;
    *model = (Model){
        .cache = cache,
        .layout = layout,
        .directory = directory,
        .userdata = userdata,
        .files = calloc(layout->n_files, sizeof(File *)),
        .refs = calloc(layout->n_slices, sizeof(SliceRef)),
        .resident_parts = calloc(layout->n_experts, sizeof(uint16_t)),
        .pins = calloc(2 * words, sizeof(uint64_t)),
        .pins_cursor = words,
        .prior = prior_new(layout),
        .parts_in_use = calloc(layout->n_groups, sizeof(uint16_t)),
    };

    bool made = model->files && model->refs && model->resident_parts && model->pins && model->prior &&
                model->parts_in_use;
    for (size_t i = 0; made && i < layout->n_files; i++)
        made = (model->files[i] = store_ref_file(cache, file_ids[i])) != NULL;
    if (!made) {
        model_free(model);
        return NULL;
    }
    model->pins_applied = model->pins + words;
    TAILQ_INIT(&model->clients);
    TAILQ_INSERT_TAIL(&cache->models, model, link);
    models_weigh(cache);
    return model;
}

void cache_model_remove(Model *model) {
    Cache *cache = model->cache;

    assert(TAILQ_EMPTY(&model->clients));
    for (BackgroundKind kind = 0; kind < N_BACKGROUND_KINDS; kind++)
        background_cancel(model, kind);
    if (model->is_busy)
        TAILQ_REMOVE(&cache->busy, model, in_busy);
    cache->pinned_blocks -= model->pinned_blocks;
    TAILQ_REMOVE(&cache->models, model, link);
    TAILQ_INSERT_TAIL(&cache->removed, model, link);
    cache->needs.another_turn = true;
}

static void finish_removal(Cache *cache) {
    Model *model = TAILQ_FIRST(&cache->removed);

    if (!model)
        return;
    cache->needs.another_turn = true;
    for (int n = 0; n < SLICES_PER_TURN && model->last_linked; n++)
        store_unlink_last(model);
    if (model->last_linked || model->n_prior_updates)
        return;

    void *userdata = model->userdata;
    TAILQ_REMOVE(&cache->removed, model, link);
    model_free(model);
    cache->hooks.model_gone(userdata);
    reclaim_trim_if_unused(cache);
}

static Slice *oldest_stale(const File *file) {
    Slice *slice = TAILQ_FIRST(&file->placed);

    return slice && slice->version != file->version ? slice : NULL;
}

bool cache_model_note_version(Model *model, size_t number, uint64_t version) {
    File *file = model->files[number];

    if (version <= file->version)
        return false;
    file->version = version;
    if (!file->is_stale)
        LIST_INSERT_HEAD(&model->cache->stale_files, file, in_stale);
    file->is_stale = true;
    return true;
}

bool cache_model_is_stale(const Model *model) {
    for (size_t i = 0; i < model->layout->n_files; i++)
        if (oldest_stale(model->files[i]))
            return true;
    return false;
}

static void drop_stale_slices(Cache *cache) {
    File *file;

    for (int n = 0; n < SLICES_PER_TURN && (file = LIST_FIRST(&cache->stale_files)); n++) {
        Slice *slice = oldest_stale(file);

        if (!slice) {
            LIST_REMOVE(file, in_stale);
            file->is_stale = false;
        } else if (!store_drop(cache, slice)) {
            /* A doomed slice is never published, so it need not hold up the file's next client. */
            slice->version = file->version;
            TAILQ_REMOVE(&file->placed, slice, in_file);
            TAILQ_INSERT_TAIL(&file->placed, slice, in_file);
        }
    }
    cache->needs.another_turn |= !LIST_EMPTY(&cache->stale_files);
}

uint64_t cache_pin_limit(const Cache *cache, uint64_t size) {
    uint64_t reserve = size / DEMAND_SHARE;
    const Model *model;

    TAILQ_FOREACH (model, &cache->models, link)
        reserve = MAX(reserve, DEMAND_SLICES * model->layout->largest_block);
    return size - MIN(size, reserve);
}

/* `sign` is 1 or -1. */
static void count_pin(Model *model, uint32_t expert, int sign) {
    const ExpertSize *size = &model->layout->experts[expert];

    (sign > 0 ? bitmap_add : bitmap_remove)(model->pins, expert);
    model->pinned_bytes += (uint64_t)sign * size->bytes;
    model->pinned_blocks += (uint64_t)sign * size->blocks;
    model->cache->pinned_blocks += (uint64_t)sign * size->blocks;
}

size_t cache_model_pin(Model *model, const uint64_t *experts) {
    Cache *cache = model->cache;
    uint64_t limit = cache_pin_limit(cache, cache->arena_limit);
    size_t words = bitmap_words(model->layout->n_experts), n_left_out = 0;

    for (size_t word = 0; word < words; word++)
        for (uint64_t bits = model->pins[word] & ~experts[word]; bits;)
            count_pin(model, bitmap_pop(&bits, word), -1);
    for (size_t word = 0; word < words; word++)
        for (uint64_t bits = experts[word] & ~model->pins[word]; bits;) {
            uint32_t expert = bitmap_pop(&bits, word);

            if (cache->pinned_blocks + model->layout->experts[expert].blocks <= limit)
                count_pin(model, expert, 1);
            else
                n_left_out++;
        }
    model->pins_cursor = 0;
    model->pins_lost = cache->pins_changed = true;
    return n_left_out;
}

const uint64_t *cache_model_pins(const Model *model) {
    return model->pins;
}

/* Brings one expert's refs in line with `pins`. Returns the number of its parts. */
static uint32_t apply_pin(Model *model, uint32_t expert) {
    const Layout *layout = model->layout;
    const Group *group = layout_group_of(layout, expert);
    bool pinned = bitmap_has(model->pins, expert);

    for (uint32_t part = 0; part < group->n_parts; part++) {
        SliceRef *ref =
            layout->experts[expert].parts_in_memory >> part & 1
                ? NULL
                : store_link(model, (uint32_t)(group - layout->groups), part, expert - group->first_expert);

        if (ref)
            store_pin(ref, pinned);
    }
    (pinned ? bitmap_add : bitmap_remove)(model->pins_applied, expert);
    return group->n_parts;
}

static void apply_pins(Cache *cache) {
    size_t effort = 0;
    Model *model;

    TAILQ_FOREACH (model, &cache->models, link) {
        for (; model->pins_cursor < bitmap_words(model->layout->n_experts); model->pins_cursor++) {
            size_t word = model->pins_cursor;

            if (effort >= SLICES_PER_TURN) {
                cache->needs.another_turn = true;
                return;
            }
            for (uint64_t bits = model->pins[word] ^ model->pins_applied[word]; bits;)
                effort += apply_pin(model, bitmap_pop(&bits, word));
        }
        if (model->pins_lost)
            background_fetch_pins(model);
        model->pins_lost = false;
    }
    cache->pins_changed = false;
}

/* Without memory the prior merely learns less. */
static void queue_prior_update(Model *model, Policy *departed, float *shares) {
    PriorUpdate *update = malloc(sizeof(*update));

    if (!update) {
        free(departed);
        free(shares);
        return;
    }
    *update = (PriorUpdate){.model = model, .departed = departed, .shares = shares};
    model->n_prior_updates++;
    STAILQ_INSERT_TAIL(&model->cache->prior_updates, update, link);
}

void model_absorb(Model *model, Policy *departed) {
    if (departed->fed_at > 0)
        queue_prior_update(model, departed, NULL);
    else
        model->cache->hooks.discard(departed);
}

static void update_priors(Cache *cache) {
    PriorUpdate *update;

    for (size_t n = 0; n < EXPERTS_LEARNT_PER_TURN && (update = STAILQ_FIRST(&cache->prior_updates));) {
        Model *model = update->model;
        uint32_t group = update->next_group++;

        if (update->departed)
            prior_absorb(model->prior, group, update->departed, cache->tokens);
        else
            prior_suggest(model->prior, group, update->shares, cache->tokens);
        n += MAX(model->layout->groups[group].n_experts, EXPERTS_LEARNT_PER_TURN / GROUPS_LEARNT_PER_TURN);
        if (update->next_group < model->layout->n_groups)
            continue;
        STAILQ_REMOVE_HEAD(&cache->prior_updates, link);
        model->n_prior_updates--;
        cache->hooks.discard(update->departed ? (void *)update->departed : update->shares);
        free(update);
    }
    cache->needs.another_turn |= !STAILQ_EMPTY(&cache->prior_updates);
}

void models_weigh(Cache *cache) {
    uint64_t room = cache_pin_limit(cache, cache->arena_size), earlier_room = cache->pin_room;
    Model *model;

    cache->pins_give_way = cache->arena_size < cache->arena_limit && cache->pinned_blocks > room;
    cache->pin_room = cache->pins_give_way ? room : UINT64_MAX;
    cache->largest_block = 0;
    TAILQ_FOREACH (model, &cache->models, link) {
        cache->largest_block = MAX(cache->largest_block, model->layout->largest_block);
        if (cache->pin_room > earlier_room && model->pinned_blocks)
            model->pins_lost = cache->pins_changed = true;
    }
}

void models_work(Cache *cache) {
    models_weigh(cache);
    update_priors(cache);
    finish_removal(cache);
    drop_stale_slices(cache);
    if (cache->pins_changed)
        apply_pins(cache);
}

void cache_model_load(Model *model, LoadPlan plan, bool asked) {
    Model *other;

    if (asked)
        TAILQ_FOREACH (other, &model->cache->models, link)
            prior_demote(other->prior, other->layout->n_groups);
    queue_prior_update(model, NULL, plan.shares);

    BackgroundKind kind = asked ? BACKGROUND_LOAD : BACKGROUND_WARM;
    background_begin(model, kind, plan.experts, plan.n_experts, asked ? plan.bytes : 0);
    model->background[kind].only_in_use = plan.only_in_use;
}

void cache_model_cancel_loads(Model *model) {
    for (BackgroundKind kind = BACKGROUND_LOAD; kind < N_BACKGROUND_KINDS; kind++)
        background_cancel(model, kind);
}

uint64_t cache_model_evict(Model *model, uint32_t expert) {
    const Group *group = layout_group_of(model->layout, expert);
    const SliceRef *ref = &model->refs[group->first_slice + expert - group->first_expert];
    uint64_t bytes = 0;

    for (unsigned parts = model->resident_parts[expert]; parts; parts &= parts - 1) {
        Slice *slice = ref[(size_t)__builtin_ctz(parts) * group->n_experts].slice;

        /* Two parts may be one slice, and then the first has taken the second with it. */
        if (slice->state == SLICE_RESIDENT && !slice->n_pins && !slice->n_leases && !slice->n_reservations) {
            store_evict(model->cache, slice);
            bytes += slice->length;
        }
    }
    return bytes;
}

void cache_model_set_mapped(Model *model, bool is_mapped) {
    model->is_mapped = is_mapped;
    if (is_mapped)
        background_cancel(model, BACKGROUND_PRELOAD);
    else if (!TAILQ_EMPTY(&model->clients))
        background_preload_from(model, 0);
}

CacheModelStats cache_model_stats(const Model *model) {
    bool fetching = model->pins_lost || background_is_pending(&model->background[BACKGROUND_PINS]);
    uint64_t absent = model->pinned_bytes - MIN(model->pinned_bytes, model->pinned_resident_bytes);

    return (CacheModelStats){
        .resident_bytes = model->resident_bytes,
        .pinned_bytes = model->pinned_resident_bytes,
        .pending_bytes = (fetching ? absent : 0) + model->background[BACKGROUND_LOAD].pending_bytes,
        .is_mapped = model->is_mapped,
    };
}

ExpertUsage cache_model_usage(Model *model, uint32_t expert) {
    const Layout *layout = model->layout;
    const Group *group = layout_group_of(layout, expert);
    unsigned present = model->resident_parts[expert] | layout->experts[expert].parts_in_memory;

    return (ExpertUsage){
        .n_parts = group->n_parts,
        .n_resident = (uint32_t)__builtin_popcount(present),
        .pinned = bitmap_has(model->pins, expert),
        .chance = store_chance(model, (uint32_t)(group - layout->groups), expert),
    };
}
