/* Models, their slices, and which of those are in the arena.
 *
 * A Slice stands for bytes of a file, and is shared by every model that lists the same extent. Its states:
 *
 *     ABSENT --store_place--> LOADING --store_loaded--> RESIDENT --evicted by store_place--> ABSENT
 *                                \--store_loaded, failed--> ABSENT
 *
 * 1. A slice has a block unless it is ABSENT, and is published in its models' directories while RESIDENT.
 * 2. A LOADING slice is never evicted or freed: the kernel may be writing to its block.
 * 3. A leased slice is never evicted for another. Leases are taken whether or not the slice is there yet.
 * 4. A reserved slice is evicted only for a read that a client is waiting for, and as a last resort.
 * 5. A pinned slice is never evicted, but it may be moved. */
#pragma once

#include "cache/allocator.h"
#include "cache/policy.h"
#include "proto/directory.h"

/* Reads cover whole units, in the file and in the arena, which satisfies O_DIRECT on common devices. */
#define READ_UNIT ((uint64_t)4096)

typedef enum { SLICE_ABSENT, SLICE_LOADING, SLICE_RESIDENT } SliceState;

typedef struct Model Model;
typedef struct Slice Slice;

typedef struct {
    FileIdentity identity;
    void *slices; /* a tsearch() tree */
    size_t n_refs;
} File;

/* A slice's place in one model. */
typedef struct SliceRef SliceRef;
struct SliceRef {
    Slice *slice;
    Model *model;
    SliceRef *next; /* of the same slice */
    uint32_t group, expert, file;
    bool pinned;
};

struct Slice {
    File *file;
    uint64_t offset;
    uint32_t length;
    SliceState state;
    uint32_t n_leases, n_reservations, n_pins;
    Block *block;
    SliceRef *refs;
};

/* Reads that nobody is waiting for, most pressing first. */
typedef enum {
    BACKGROUND_PINS,
    BACKGROUND_LOAD,
    BACKGROUND_WARM,
    BACKGROUND_PRELOAD,
    N_BACKGROUND_KINDS
} BackgroundKind;

typedef struct {
    uint32_t *order; /* slice numbers; NULL for all in their own order */
    size_t n, cursor;
} Background;

struct Model {
    TAILQ_ENTRY(Model) link;
    File **files;
    Group *groups;
    SliceRef *refs; /* by slice number */
    size_t n_files, n_groups, n_slices;
    DirectoryEntry *directory; /* the caller's */
    uint64_t bytes, resident_bytes;
    uint64_t block_bytes, largest_block;

    LIST_HEAD(, CacheClient) clients;
    Background background[N_BACKGROUND_KINDS];
    bool *visited; /* by group */

    Policy **policies; /* the lasting one, then one for each client */
    size_t n_policies, policies_capacity;
    double aged_at;

    void *userdata;
};

typedef struct {
    Allocator allocator;
    TAILQ_HEAD(, Model) models;
    void *files; /* a tsearch() tree */
    double now;  /* in tokens */
    uint64_t resident_bytes, evictions;
    uint64_t pinned_blocks; /* bytes of arena that pinned slices take, or will */
    bool pins_scattered;    /* they may not all be at the front */
} Store;

void store_init(Store *store);
/* Every model must have been removed, and every read finished. */
void store_deinit(Store *store);

Model *store_find_model(const Store *store, const Catalog *catalog);
/* `directory` is zeroed, has an entry per slice, and outlives the model. NULL when out of memory. */
Model *store_add_model(Store *store, const Catalog *catalog, DirectoryEntry *directory);
void store_remove_model(Store *store, Model *model);

/* Slices of one length get blocks of one size, however they straddle units, so that holes fit again. */
static inline uint64_t slice_block_size(const Slice *slice) {
    return (slice->length + 2 * READ_UNIT - 1) / READ_UNIT * READ_UNIT;
}

/* Abandoned slices are of models without clients; unwanted ones are in no request. */
typedef enum { EVICT_NOTHING, EVICT_ABANDONED, EVICT_UNWANTED, EVICT_RESERVED } Eviction;

/* Gives an ABSENT slice a block, evicting no more boldly than allowed. False if there is no room. */
bool store_place(Store *store, Slice *slice, Eviction allowed);
void store_loaded(Store *store, Slice *slice, bool succeeded);

/* Of a RESIDENT slice, whatever holds it. Returns the hole that it leaves. */
Block *store_evict(Store *store, Slice *slice);
/* Moves a RESIDENT slice to the start of `hole`, which is large enough or directly before it. */
void store_move(Store *store, Slice *slice, Block *hole, char *arena);
void store_pin(Store *store, SliceRef *ref, bool pinned);

/* Of an expert that is numbered through the whole model. NULL after its last part. */
SliceRef *model_expert_part(const Model *model, uint32_t expert, uint32_t part);
/* The sum of its clients' and its lasting chance of choosing the expert. */
float model_chance(Model *model, uint32_t expert, double now);
