/* Models, their slices, and which of those are in the arena.
 *
 * A Slice stands for bytes of a file, and is shared by every model that lists the same extent. Its states:
 *
 *     ABSENT --store_place--> LOADING --store_loaded--> RESIDENT --evicted by store_place--> ABSENT
 *                                \--store_loaded, failed--> ABSENT
 *
 * 1. A slice has a block unless it is ABSENT, and is published in its models' directories while RESIDENT.
 * 2. A LOADING slice is never evicted or freed: the kernel may be writing to its block.
 * 3. A leased slice is never evicted. Leases are taken whether or not the slice is there yet.
 * 4. A reserved slice is evicted only for a read that a client is waiting for, and as a last resort. */
#pragma once

#include "daemon/cache/allocator.h"
#include "daemon/cache/forecast.h"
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
typedef struct Listing Listing;
struct Listing {
    Slice *slice;
    Model *model;
    Listing *next; /* of the same slice */
    uint32_t group, expert, file;
};

struct Slice {
    File *file;
    uint64_t offset;
    uint32_t length;
    SliceState state;
    uint32_t n_leases, n_reservations;
    Block *block;
    Listing *listings;
};

struct Model {
    TAILQ_ENTRY(Model) link;
    File **files;
    Group *groups;
    Listing *listings; /* by slice number */
    size_t n_files, n_groups, n_slices;
    DirectoryEntry *directory; /* the caller's */
    uint64_t bytes, resident_bytes;

    Forecast **forecasts; /* the lasting one, then one for each client */
    size_t n_forecasts, forecasts_capacity;
    double aged_at;

    void *userdata;
};

typedef struct {
    Allocator allocator;
    TAILQ_HEAD(, Model) models;
    void *files; /* a tsearch() tree */
    double now;  /* in tokens */
    uint64_t resident_bytes, evictions;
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

typedef enum { EVICT_NOTHING, EVICT_UNWANTED, EVICT_RESERVED } Eviction;

/* Gives an ABSENT slice a block, evicting no more boldly than allowed. False if there is no room. */
bool store_place(Store *store, Slice *slice, Eviction allowed);
void store_loaded(Store *store, Slice *slice, bool succeeded);
