#include "cache/store.h"

#include <assert.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/macros.h"

/* Above the worth of any slice that nobody has asked for. */
#define RESERVED_PRICE 1e4F

static int compare_files(const void *a, const void *b) {
    return memcmp(&((const File *)a)->identity, &((const File *)b)->identity, sizeof(FileIdentity));
}

static int compare_slices(const void *left, const void *right) {
    const Slice *a = left, *b = right;

    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->length > b->length) - (a->length < b->length);
}

/* The tree's element equal to `key`, after inserting a copy if there was none. NULL when out of memory. */
static void *intern(void **tree, const void *key, size_t size, int (*compare)(const void *, const void *)) {
    void **node = tsearch(key, tree, compare);

    if (!node || *node != key)
        return node ? *node : NULL;

    void *copy = malloc(size);
    if (copy)
        *node = memcpy(copy, key, size);
    else
        tdelete(key, tree, compare);
    return copy;
}

static void file_unref(Store *store, File *file) {
    if (--file->n_refs)
        return;
    tdelete(file, &store->files, compare_files);
    free(file);
}

static DirectoryEntry *ref_entry(const SliceRef *ref) {
    return &ref->model->directory[ref - ref->model->refs];
}

static void ref_publish(const SliceRef *ref) {
    const Slice *slice = ref->slice;

    directory_publish(ref_entry(ref), slice->block->offset + slice->offset % READ_UNIT);
    ref->model->resident_bytes += slice->length;
}

static void slice_publish(Store *store, Slice *slice) {
    slice->state = SLICE_RESIDENT;
    store->resident_bytes += slice->length;
    for (const SliceRef *ref = slice->refs; ref; ref = ref->next)
        ref_publish(ref);
}

/* Returns the hole that the slice leaves. */
static Block *slice_vacate(Store *store, Slice *slice) {
    Block *block = slice->block;

    if (slice->state == SLICE_RESIDENT) {
        for (SliceRef *ref = slice->refs; ref; ref = ref->next) {
            directory_withdraw(ref_entry(ref));
            ref->model->resident_bytes -= slice->length;
        }
        store->resident_bytes -= slice->length;
    }
    slice->state = SLICE_ABSENT;
    slice->block = NULL;
    return allocator_give_back(&store->allocator, block);
}

static void slice_free_if_unlisted(Store *store, Slice *slice) {
    if (slice->refs || slice->state == SLICE_LOADING)
        return;
    if (slice->block)
        slice_vacate(store, slice);
    tdelete(slice, &slice->file->slices, compare_slices);
    file_unref(store, slice->file);
    free(slice);
}

void store_init(Store *store) {
    *store = (Store){0};
    allocator_init(&store->allocator);
    TAILQ_INIT(&store->models);
}

void store_deinit(Store *store) {
    assert(TAILQ_EMPTY(&store->models) && !store->files);
    allocator_deinit(&store->allocator);
}

static bool model_matches(const Model *model, const Catalog *catalog) {
    if (model->n_files != catalog->n_files || model->n_groups != catalog->n_groups ||
        memcmp(model->groups, catalog->groups, catalog->n_groups * sizeof(Group)) != 0)
        return false;
    for (size_t i = 0; i < catalog->n_files; i++)
        if (memcmp(&model->files[i]->identity, &catalog->files[i], sizeof(FileIdentity)) != 0)
            return false;
    for (size_t i = 0; i < catalog->n_extents; i++) {
        const SliceRef *ref = &model->refs[i];
        const Extent *extent = &catalog->extents[i];

        if (ref->file != extent->file || ref->slice->offset != extent->offset ||
            ref->slice->length != extent->length)
            return false;
    }
    return true;
}

Model *store_find_model(const Store *store, const Catalog *catalog) {
    Model *model;

    TAILQ_FOREACH (model, &store->models, link)
        if (model_matches(model, catalog))
            return model;
    return NULL;
}

static bool model_list_slice(Model *model, const Extent *extent, uint32_t group) {
    const Group *g = &model->groups[group];
    Slice key = {.file = model->files[extent->file], .offset = extent->offset, .length = extent->length};
    Slice *slice = intern(&key.file->slices, &key, sizeof(key), compare_slices);

    if (!slice)
        return false;
    if (!slice->refs && slice->state == SLICE_ABSENT)
        slice->file->n_refs++;

    SliceRef *ref = &model->refs[model->n_slices];
    *ref = (SliceRef){
        .slice = slice,
        .model = model,
        .next = slice->refs,
        .group = group,
        .expert = g->first_expert + (uint32_t)(model->n_slices - g->first_slice) % g->n_experts,
        .file = extent->file,
    };
    slice->refs = ref;
    model->n_slices++;
    model->bytes += slice->length;
    model->block_bytes += slice_block_size(slice);
    model->largest_block = MAX(model->largest_block, slice_block_size(slice));
    if (slice->state == SLICE_RESIDENT)
        ref_publish(ref);
    return true;
}

static bool model_fill(Store *store, Model *model, const Catalog *catalog) {
    model->files = calloc(catalog->n_files, sizeof(File *));
    model->groups = calloc(catalog->n_groups, sizeof(Group));
    model->refs = calloc(catalog->n_extents, sizeof(SliceRef));
    model->visited = calloc(catalog->n_groups, sizeof(bool));
    if (!model->files || !model->groups || !model->visited || !model->refs ||
        !RESERVE(model->policies, model->policies_capacity, 1))
        return false;

    memcpy(model->groups, catalog->groups, catalog->n_groups * sizeof(Group));
    model->n_groups = catalog->n_groups;
    model->policies[0] = policy_new(model->groups, (uint32_t)model->n_groups);
    if (!model->policies[0])
        return false;
    model->n_policies = 1;

    for (size_t i = 0; i < catalog->n_files; i++) {
        File *file =
            intern(&store->files, &(File){.identity = catalog->files[i]}, sizeof(File), compare_files);

        if (!file)
            return false;
        file->n_refs++;
        model->files[model->n_files++] = file;
    }
    for (uint32_t g = 0; g < catalog->n_groups; g++)
        for (uint32_t i = 0; i < catalog->groups[g].n_experts * catalog->groups[g].n_parts; i++)
            if (!model_list_slice(model, &catalog->extents[model->n_slices], g))
                return false;
    return true;
}

Model *store_add_model(Store *store, const Catalog *catalog, DirectoryEntry *directory) {
    Model *model = calloc(1, sizeof(*model));

    if (!model)
        return NULL;
    model->directory = directory;
    model->aged_at = -1;
    TAILQ_INSERT_TAIL(&store->models, model, link);
    if (model_fill(store, model, catalog))
        return model;
    store_remove_model(store, model);
    return NULL;
}

void store_remove_model(Store *store, Model *model) {
    assert(model->n_policies <= 1);

    /* Backwards, so that a catalog that repeats an extent finds each ref at the head of its chain. */
    for (size_t i = model->n_slices; i-- > 0;) {
        SliceRef *ref = &model->refs[i], **place = &ref->slice->refs;

        store_pin(store, ref, false);
        while (*place != ref)
            place = &(*place)->next;
        *place = ref->next;
        /* A client may still have the directory mapped, and nobody would withdraw the entry later. */
        if (ref->slice->state == SLICE_RESIDENT)
            directory_withdraw(ref_entry(ref));
        slice_free_if_unlisted(store, ref->slice);
    }
    for (size_t i = 0; i < model->n_files; i++)
        file_unref(store, model->files[i]);
    if (model->n_policies)
        policy_free(model->policies[0]);
    TAILQ_REMOVE(&store->models, model, link);
    for (size_t i = 0; i < N_BACKGROUND_KINDS; i++)
        free(model->background[i].order);
    free(model->visited);
    free(model->policies);
    free(model->refs);
    free(model->groups);
    free(model->files);
    free(model);
}

SliceRef *model_expert_part(const Model *model, uint32_t expert, uint32_t part) {
    const Group *group = groups_find(model->groups, model->n_groups, expert);

    return part < group->n_parts ? &model->refs[group_slice(group, part, expert - group->first_expert)]
                                 : NULL;
}

static void model_age(Model *model, double now) {
    for (size_t i = 0; model->aged_at != now && i < model->n_policies; i++)
        policy_age(model->policies[i], now);
    model->aged_at = now;
}

float model_chance(Model *model, uint32_t expert, double now) {
    float chance = 0;

    model_age(model, now);
    for (size_t i = 0; i < model->n_policies; i++)
        chance += model->policies[i]->weight * model->policies[i]->chance[expert];
    return chance;
}

typedef struct {
    double now;
    Eviction allowed;
} Pricing;

static float slice_price(const void *owner, void *context) {
    const Slice *slice = owner;
    const Pricing *pricing = context;
    float worth = 0;

    if (slice->state == SLICE_LOADING || slice->n_leases || slice->n_pins)
        return -1;
    if (slice->n_reservations)
        return pricing->allowed == EVICT_RESERVED ? RESERVED_PRICE : -1;

    for (const SliceRef *ref = slice->refs; ref; ref = ref->next) {
        Model *model = ref->model;

        if (pricing->allowed == EVICT_ABANDONED && !LIST_EMPTY(&model->clients))
            return -1;
        model_age(model, pricing->now);
        for (size_t i = 0; i < model->n_policies; i++)
            worth += policy_worth(model->policies[i], ref->group, ref->expert);
    }
    return worth;
}

static bool make_room(Store *store, uint64_t size, Eviction allowed) {
    Pricing pricing = {store->now, allowed};
    Block *block = allocator_find_run(&store->allocator, size, slice_price, &pricing);

    if (!block)
        return false;
    for (;; block = TAILQ_NEXT(block, by_address)) {
        if (block->owner)
            block = store_evict(store, block->owner);
        if (block->size >= size)
            return true;
    }
}

bool store_place(Store *store, Slice *slice, Eviction allowed) {
    uint64_t size = slice_block_size(slice);

    assert(slice->state == SLICE_ABSENT);
    slice->block = allocator_take(&store->allocator, size, slice);
    for (Eviction level = MIN(allowed, EVICT_UNWANTED); level && !slice->block && level <= allowed; level++)
        if (make_room(store, size, level))
            slice->block = allocator_take(&store->allocator, size, slice);
    if (slice->block)
        slice->state = SLICE_LOADING;
    return slice->block;
}

void store_loaded(Store *store, Slice *slice, bool succeeded) {
    assert(slice->state == SLICE_LOADING);
    if (succeeded) {
        slice_publish(store, slice);
        store->pins_scattered |= slice->n_pins > 0;
    } else {
        slice_vacate(store, slice);
    }
    slice_free_if_unlisted(store, slice);
}

Block *store_evict(Store *store, Slice *slice) {
    store->evictions++;
    return slice_vacate(store, slice);
}

void store_move(Store *store, Slice *slice, Block *hole, char *arena) {
    uint64_t from = slice->block->offset, size = slice_block_size(slice);

    /* A merge keeps the earlier block, so `hole` stays valid. */
    slice_vacate(store, slice);
    slice->block = allocator_take_from(&store->allocator, hole, size, slice);
    memmove(arena + slice->block->offset, arena + from, size);
    slice_publish(store, slice);
}

void store_pin(Store *store, SliceRef *ref, bool pinned) {
    Slice *slice = ref->slice;

    if (ref->pinned == pinned)
        return;
    ref->pinned = pinned;
    if (pinned && !slice->n_pins++)
        store->pinned_blocks += slice_block_size(slice);
    if (!pinned && !--slice->n_pins)
        store->pinned_blocks -= slice_block_size(slice);
    store->pins_scattered = true;
}
