#include "cache/store.h"

#include <assert.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/bitmap.h"

/* A worth is a sum of at most a hundred chances, so these outweigh any slice that nobody has asked for. */
#define RESERVED_PRICE 1e4F
#define PINNED_PRICE 1e6F
/* These two bound the work on one slice, whatever catalogs and however many clients there are. */
#define MOST_REFS 64
#define MOST_POLICIES 32

static int compare_files(const void *left, const void *right) {
    const File *a = left, *b = right;

    return (a->id > b->id) - (a->id < b->id);
}

static int compare_slices(const void *left, const void *right) {
    const Slice *a = left, *b = right;

    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->length > b->length) - (a->length < b->length);
}

/* Inserts `fresh`, or frees it if the tree has its equal. Returns the tree's; NULL when out of memory. */
static void *intern(void **tree, void *fresh, int (*compare)(const void *, const void *)) {
    void **node = tsearch(fresh, tree, compare), *found = node ? *node : NULL;

    if (found != fresh)
        free(fresh);
    return found;
}

File *store_ref_file(Cache *cache, uint64_t id) {
    File *file = malloc(sizeof(*file));

    if (!file)
        return NULL;
    *file = (File){.id = id};
    TAILQ_INIT(&file->placed);
    file = intern(&cache->files, file, compare_files);
    if (file)
        file->n_refs++;
    return file;
}

void store_unref_file(Cache *cache, File *file) {
    if (--file->n_refs)
        return;
    if (file->is_stale)
        LIST_REMOVE(file, in_stale);
    tdelete(file, &cache->files, compare_files);
    free(file);
}

bool slice_is_sane(const Slice *slice) {
    bool whole = slice->state >= SLICE_MOVING;

    return (slice->block != NULL) == (slice->state != SLICE_ABSENT) &&
           (!slice->block || slice->block->owner == slice) && slice->issued <= slice_read_size(slice) &&
           (!whole || slice->issued == slice_read_size(slice)) && (!slice->doomed || slice->n_in_flight) &&
           (slice->state == SLICE_LOADING || slice->n_in_flight == (slice->state == SLICE_MOVING)) &&
           slice->n_pins <= slice->n_refs && (slice->refs || !(slice->n_leases + slice->n_reservations));
}

/* Adds the slice to one model's directory, or withdraws it. */
static void ref_show(const SliceRef *ref, bool shown) {
    Model *model = ref->model;
    DirectoryEntry *entry = &model->directory[ref - model->refs];

    assert((model->resident_parts[ref->expert] >> ref->part & 1) != shown);
    if (shown)
        directory_publish(entry, ref->slice->block->offset + ref->slice->offset % READ_UNIT);
    else
        directory_withdraw(entry);
    model->resident_parts[ref->expert] ^= (uint16_t)(1 << ref->part);
}

/* `sign` is 1 or -1. A MOVING slice counts as resident. */
static void ref_count(const SliceRef *ref, int sign) {
    uint64_t change = ref->slice->state >= SLICE_MOVING ? (uint64_t)sign * ref->slice->length : 0;

    ref->model->resident_bytes += change;
    ref->model->pinned_resident_bytes += ref->pinned ? change : 0;
}

/* Every change of state goes through here, and a slice is withdrawn before its block is given away. */
static void set_state(Cache *cache, Slice *slice, SliceState state) {
    SliceState old = slice->state;

    for (const SliceRef *ref = slice->refs; ref; ref = ref->next)
        ref_count(ref, -1);
    slice->state = (uint8_t)state;
    cache->resident_bytes += (uint64_t)((state >= SLICE_MOVING) - (old >= SLICE_MOVING)) * slice->length;
    for (const SliceRef *ref = slice->refs; ref; ref = ref->next) {
        ref_count(ref, 1);
        if (old == SLICE_RESIDENT || state == SLICE_RESIDENT)
            ref_show(ref, state == SLICE_RESIDENT);
    }
}

static void note_withdrawal(Cache *cache, const Slice *slice) {
    cache->epoch += slice->n_leases || slice->n_reservations;
}

/* Those who count on the slice will have it read again. */
static void note_loss(Cache *cache, const Slice *slice) {
    cache->pinned_placed -= slice->n_pins ? slice_block_size(slice) : 0;
    note_withdrawal(cache, slice);
    /* A pin whose read failed is not tried again at once, or a bad sector would be read for ever. One that
     * gave way waits for a larger arena. */
    bool is_missed = slice->n_pins && !slice->failed && !cache->pins_give_way;
    for (const SliceRef *ref = slice->refs; is_missed && ref; ref = ref->next) {
        ref->model->pins_lost |= ref->pinned;
        cache->pins_changed = true;
    }
}

static Block *vacate(Cache *cache, Slice *slice) {
    Block *block = slice->block;

    assert(block && !slice->n_in_flight);
    set_state(cache, slice, SLICE_ABSENT);
    TAILQ_REMOVE(&slice->file->placed, slice, in_file);
    slice->block = NULL;
    slice->doomed = false;
    note_loss(cache, slice);
    assert(slice_is_sane(slice));
    return allocator_settle(&cache->allocator, block, BLOCK_HOLE);
}

static void free_if_unlisted(Cache *cache, Slice *slice) {
    if (slice->refs || slice->n_in_flight)
        return;
    if (slice->block)
        vacate(cache, slice);
    if (slice->shared)
        tdelete(slice, &slice->file->slices, compare_slices);
    store_unref_file(cache, slice->file);
    free(slice);
}

static Slice *slice_new(File *file, const Extent *extent, bool shared) {
    Slice *fresh = malloc(sizeof(*fresh));

    if (!fresh)
        return NULL;
    *fresh = (Slice){.offset = extent->offset, .length = extent->length, .shared = shared};

    Slice *slice = shared ? intern(&file->slices, fresh, compare_slices) : fresh;
    if (slice && !slice->file) {
        slice->file = file;
        file->n_refs++;
    }
    return slice;
}

SliceRef *store_link(Model *model, uint32_t group, uint32_t part, uint32_t expert) {
    const Group *g = &model->layout->groups[group];
    uint32_t number = g->first_slice + part * g->n_experts + expert;
    const Extent *extent = &model->layout->extents[number];
    SliceRef *ref = &model->refs[number];

    if (ref->slice)
        return ref;

    Slice *slice = slice_new(model->files[extent->file], extent, true);
    if (slice && slice->n_refs == MOST_REFS)
        slice = slice_new(model->files[extent->file], extent, false);
    if (!slice)
        return NULL;
    *ref = (SliceRef){
        .slice = slice,
        .model = model,
        .next = slice->refs,
        .earlier = model->last_linked,
        .expert = g->first_expert + expert,
        .group = (uint16_t)group,
        .part = (uint8_t)part,
    };
    slice->refs = model->last_linked = ref;
    slice->n_refs++;
    model->cache->n_linked++;
    ref_count(ref, 1);
    if (slice->state == SLICE_RESIDENT)
        ref_show(ref, true);
    return ref;
}

void store_unlink_last(Model *model) {
    SliceRef *ref = model->last_linked, **place = &ref->slice->refs;
    Slice *slice = ref->slice;

    store_pin(ref, false);
    ref_count(ref, -1);
    /* A client may still have the directory mapped, and nobody would withdraw the entry later. */
    if (slice->state == SLICE_RESIDENT)
        ref_show(ref, false);
    while (*place != ref)
        place = &(*place)->next;
    *place = ref->next;
    slice->n_refs--;
    model->cache->n_linked--;
    model->last_linked = ref->earlier;
    free_if_unlisted(model->cache, slice);
}

void store_pin(SliceRef *ref, bool pinned) {
    Cache *cache = ref->model->cache;
    Slice *slice = ref->slice;

    if (ref->pinned == pinned)
        return;
    ref_count(ref, -1);
    ref->pinned = pinned;
    ref_count(ref, 1);
    slice->n_pins += pinned ? 1 : (uint32_t)-1;
    if (slice->block && slice->n_pins == pinned)
        cache->pinned_placed += pinned ? slice_block_size(slice) : -slice_block_size(slice);
    cache->pins_scattered |= slice->block != NULL;
}

float store_chance(Model *model, uint32_t group, uint32_t expert) {
    float chance = prior_chance(model->prior, group, expert, model->cache->tokens);
    const CacheClient *client = TAILQ_FIRST(&model->clients);

    for (size_t n = 0; client && n < MOST_POLICIES; n++, client = TAILQ_NEXT(client, in_model))
        chance += policy_chance(client->policy, expert, model->cache->tokens);
    return chance;
}

bool slice_is_idle(const Slice *slice) {
    for (const SliceRef *ref = slice->refs; ref; ref = ref->next)
        if (!TAILQ_EMPTY(&ref->model->clients))
            return false;
    return true;
}

/* The misses of one step compare many of the same slices, so a worth is kept for a while. */
float slice_worth(const Cache *cache, Slice *slice) {
    size_t n_policies = 0;

    if (slice->priced_in == cache->price_round)
        return slice->worth;
    slice->priced_in = cache->price_round;
    slice->worth = (float)slice->expected / UINT8_MAX;
    for (const SliceRef *ref = slice->refs; ref; ref = ref->next) {
        const CacheClient *client = TAILQ_FIRST(&ref->model->clients);

        slice->worth += prior_worth(ref->model->prior, ref->group, ref->expert, cache->tokens);
        for (; client && n_policies < MOST_POLICIES; n_policies++, client = TAILQ_NEXT(client, in_model))
            slice->worth += policy_worth(client->policy, ref->group, ref->expert, cache->tokens);
    }
    return slice->worth;
}

typedef struct {
    const Cache *cache;
    Eviction allowed;
    RoomSearch *search;
} Pricing;

static bool is_in_load(const Slice *slice, const Model *model) {
    const uint64_t *listed = model->background[BACKGROUND_LOAD].listed;

    for (const SliceRef *ref = slice->refs; listed && ref; ref = ref->next)
        if (ref->model == model && bitmap_has(listed, ref->expert))
            return true;
    return false;
}

static float slice_price(void *owner, void *context) {
    Slice *slice = owner;
    const Pricing *pricing = context;
    const Cache *cache = pricing->cache;
    bool is_pressing = pricing->allowed == EVICT_RESERVED;

    if (slice->n_in_flight || slice->n_leases || (slice->n_reservations && !is_pressing)) {
        pricing->search->met_hold = true;
        return -1;
    }
    if (slice->n_pins && cache->pinned_placed <= cache->pin_room)
        return cache->pins_give_way && is_pressing ? PINNED_PRICE : -1;
    if (slice->n_reservations)
        return RESERVED_PRICE;
    if ((pricing->allowed == EVICT_IDLE && !slice_is_idle(slice)) ||
        (pricing->search->loading && is_in_load(slice, pricing->search->loading)))
        return -1;

    float worth = slice_worth(cache, slice), limit = pricing->search->price_limit;
    return limit > 0 && worth >= limit ? -1 : worth;
}

/* Returns a hole of at least `size` bytes, or NULL. */
static Block *make_room(Cache *cache, uint64_t size, Eviction allowed, RoomSearch *search) {
    Pricing pricing = {cache, allowed, search};
    Block *block = allocator_find_run(&cache->allocator, size, slice_price, &pricing, &search->n_blocks);

    for (; block; block = TAILQ_NEXT(block, by_address)) {
        if (block->owner)
            block = store_evict(cache, block->owner);
        if (block->size >= size)
            break;
    }
    return block;
}

/* Whether the arena's memory or its pins are about to lie elsewhere. */
static bool is_being_rearranged(const Cache *cache) {
    return cache_may_grow(cache) || cache->allocator.bytes[BLOCK_CHANGING] || cache->reclaim.phase ||
           cache->pins_changed || !TAILQ_EMPTY(&cache->removed) || cache->compaction.under_way ||
           (cache->pins_scattered && !cache->pins_give_way);
}

Placement store_place(Cache *cache, Slice *slice, Eviction allowed, RoomSearch *search) {
    Allocator *allocator = &cache->allocator;
    uint64_t size = slice_block_size(slice);

    assert(slice->state == SLICE_ABSENT && slice_is_sane(slice));
    slice->block = allocator_take(allocator, size, slice);
    for (Eviction level = MIN(allowed, EVICT_UNWANTED); level && !slice->block && level <= allowed; level++) {
        Block *hole = make_room(cache, size, level, level == allowed ? search : &(RoomSearch){0});

        slice->block = hole ? allocator_take_from(allocator, hole, size, slice) : NULL;
    }
    if (!slice->block && allowed && search->n_blocks < allocator->n_blocks)
        return PLACE_STILL_LOOKING;

    bool may_pass = search->met_hold || is_being_rearranged(cache);
    *search = (RoomSearch){.loading = search->loading};
    if (!slice->block)
        return may_pass ? PLACE_NO_ROOM : PLACE_NEVER;

    cache->pinned_placed += slice->n_pins ? size : 0;
    slice->issued = 0;
    slice->failed = false;
    slice->version = slice->file->version;
    TAILQ_INSERT_TAIL(&slice->file->placed, slice, in_file);
    set_state(cache, slice, SLICE_LOADING);
    assert(slice_is_sane(slice));
    return PLACED;
}

bool store_may_ever_fit(const Cache *cache, const Slice *slice) {
    return (slice->n_pins && !cache->pins_give_way) || slice_block_size(slice) <= cache_unpinned(cache);
}

void store_transfer_done(Cache *cache, Slice *slice, bool succeeded) {
    assert(slice->n_in_flight && slice_is_sane(slice));
    slice->failed |= !succeeded;
    slice->doomed |= !succeeded;
    if (--slice->n_in_flight)
        return;
    if (slice->doomed) {
        vacate(cache, slice);
    } else if (slice->issued == slice_read_size(slice)) {
        cache->pins_scattered |= slice->n_pins && slice->state == SLICE_LOADING;
        set_state(cache, slice, SLICE_RESIDENT);
    }
    assert(slice_is_sane(slice));
    free_if_unlisted(cache, slice);
}

bool store_replace(Cache *cache, Slice *slice) {
    Slice *fresh = malloc(sizeof(*fresh));

    if (!fresh)
        return false;
    assert(slice->state == SLICE_LOADING && slice->n_in_flight && !slice->n_abandoned);
    *fresh = *slice;
    fresh->state = SLICE_ABSENT;
    fresh->block = NULL;
    fresh->n_in_flight = 0;
    fresh->doomed = false;
    fresh->file->n_refs++;
    if (slice->shared)
        *(Slice **)tfind(slice, &slice->file->slices, compare_slices) = fresh;
    for (SliceRef *ref = fresh->refs; ref; ref = ref->next)
        ref->slice = fresh;
    note_loss(cache, fresh);

    slice->refs = NULL;
    slice->n_refs = 0;
    slice->n_leases = slice->n_reservations = slice->n_pins = 0;
    slice->shared = false;
    slice->doomed = true;
    assert(slice_is_sane(slice) && slice_is_sane(fresh));
    free_if_unlisted(cache, fresh);
    return true; /* NOLINT(clang-analyzer-unix.Malloc): its refs own it. */
}

Block *store_evict(Cache *cache, Slice *slice) {
    assert(slice_is_sane(slice));
    cache->evictions += slice->state == SLICE_RESIDENT;
    return vacate(cache, slice);
}

bool store_drop(Cache *cache, Slice *slice) {
    if (slice->n_in_flight) {
        slice->doomed = true;
        return false;
    }
    store_evict(cache, slice);
    return true;
}

void store_begin_move(Slice *slice) {
    assert(slice->state == SLICE_RESIDENT);
    slice->n_in_flight = 1;
    note_withdrawal(slice->refs->model->cache, slice);
    set_state(slice->refs->model->cache, slice, SLICE_MOVING);
    assert(slice_is_sane(slice));
}
