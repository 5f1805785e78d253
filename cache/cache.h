/* The cache decides what the arena holds, what to read next and for whom. This is its only public header.
 *
 * It does no I/O and reads no clock, so the simulator and the tests run the code that the daemon runs. Its
 * caller repeats these steps after every event:
 *
 *     cache_work()          does a little of the work that is too long for one call
 *     cache_next_release()  until it returns false; free those pages, then call cache_pages_done()
 *     cache_next_read()     until it returns false; start each read, then call cache_read_done()
 *     cache_needs()         says what the cache waits for, and whether to call cache_next_commit()
 *
 * One pass through them is a turn. One thread at a time makes the calls, and has checked every index.
 *
 * The work of a call does not grow with a model or with the arena, except for flat passes over one group or
 * one bitmap. Longer work is cut up by constants that end in _PER_TURN, here and in the daemon. They all have
 * the same wide bounds: a miss may wait behind a turn, so a turn should not take much longer than a read, and
 * it should do enough to be worth the system calls between two turns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/clock.h"
#include "proto/directory.h"

/* Reads cover whole units, in the file and in the arena, which satisfies O_DIRECT on common devices. */
#define READ_UNIT ((uint64_t)4096)

typedef struct Cache Cache;
typedef struct Model Model;
typedef struct CacheClient CacheClient;

/* ---- Layouts: where a model's slices lie. A layout never changes, so any thread may read it. ---- */

typedef struct {
    uint32_t layer, n_experts, n_parts;
    uint32_t first_slice;  /* slices are numbered by group, then part, then expert */
    uint32_t first_expert; /* experts are also numbered through the whole model */
} Group;

typedef struct {
    uint64_t offset;
    uint32_t length, file;
} Extent;

typedef struct {
    uint64_t bytes;
    uint64_t blocks;          /* the bytes of arena that it takes */
    uint16_t parts_in_memory; /* a bit for each part that needs no place in the arena */
} ExpertSize;

typedef struct {
    Group *groups;
    Extent *extents;
    bool *in_memory; /* by file: it lives in RAM, so clients compute from their own mappings */
    size_t n_groups, n_slices, n_files;

    /* layout_complete() fills in the rest. */
    uint32_t n_experts;
    ExpertSize *experts;
    uint64_t bytes, blocks, largest_block;
} Layout;

/* Fills in first_slice and first_expert, and returns the number of slices. */
uint64_t groups_number(Group *groups, size_t n_groups);
/* The groups must be numbered. This visits every slice. It returns false when out of memory. */
bool layout_complete(Layout *layout);
void layout_deinit(Layout *layout);
/* Here and below, `expert` is numbered through the whole model unless a group is given with it. */
const Group *layout_group_of(const Layout *layout, uint32_t expert);

/* Slices of one length get blocks of one size, however they straddle units, so that holes fit again. */
static inline uint64_t block_size_of(uint64_t length) {
    return (length + 2 * READ_UNIT - 1) / READ_UNIT * READ_UNIT;
}

/* ---- The cache as a whole ---- */

typedef struct {
    void (*discard)(void *memory);      /* frees memory that may be large enough for that to be slow */
    void (*model_gone)(void *userdata); /* a removed model's layout and directory are no longer used */
} CacheHooks;

typedef struct {
    uint64_t limit; /* what the user allows; pins may take a share of it */
    uint64_t size;  /* the most memory that the arena may have now */
    uint64_t least; /* free memory is kept, rather than released, up to this much in all */
} ArenaSizes;

typedef struct {
    uint64_t limit, size;
    uint64_t committed; /* the memory that it has, which follows the size */
    uint64_t free_bytes, resident_bytes;
    uint64_t pinned_blocks; /* the bytes of arena that pins take, or will once they are read */
    uint64_t unpinned;      /* the part of the size that pins cannot have */
    uint64_t evictions, compacted_bytes;
    bool pins_give_way; /* the arena is too small for all of them */
} CacheStats;

typedef enum {
    MEMORY_UNWANTED,
    MEMORY_WELCOME, /* reads are likely to need it */
    MEMORY_AWAITED, /* a read waits for it, or soon will */
} MemoryNeed;

/* What stopped the calls since the last cache_work() from doing more. */
typedef struct {
    bool another_turn; /* there is work that waits for nothing */
    MemoryNeed memory; /* for more of the arena to be committed */
    bool room;         /* a read found no room, because of leases or other reads */
    uint64_t again_at; /* background reads wait until then; UINT64_MAX if none do */
} CacheNeeds;

/* The arena has `span` addresses and no memory yet, and that is also its limit and its size. Memory comes
 * and goes in units of `page`. `arena` is touched only to move slices and to scrub. NULL when out of
 * memory. */
Cache *cache_new(uint64_t span, uint64_t page, char *arena, CacheHooks hooks);
/* Every model must have been removed, and every read reported. */
void cache_free(Cache *cache);

/* If the size equals the limit, pins must be within cache_pin_limit() of it. */
void cache_set_sizes(Cache *cache, ArenaSizes sizes);
/* Whether to read all of a model that fits while its device is idle. */
void cache_set_preload(Cache *cache, bool preload);
/* How much of an arena of `size` pins may take. The rest is for demand reads. */
uint64_t cache_pin_limit(const Cache *cache, uint64_t size);

void cache_work(Cache *cache);
CacheNeeds cache_needs(const Cache *cache);
CacheStats cache_stats(const Cache *cache);
/* Checks every invariant, and so visits every slice. */
bool cache_is_sane(const Cache *cache);

/* ---- Pages. While a range is being committed or released, nothing lies in it and nothing is placed there,
 * so a late release can never clear a slice. ---- */

typedef struct {
    uint64_t offset, size;
    bool is_sweep;       /* it should have no memory already */
    struct Block *block; /* the cache's own */
} PageRange;

/* Chooses up to `most` bytes to commit. It returns false if the arena has all its memory. */
bool cache_next_commit(Cache *cache, uint64_t most, PageRange *ret);
bool cache_next_release(Cache *cache, PageRange *ret);
/* Ends a commit or a release. */
void cache_pages_done(Cache *cache, const PageRange *range, bool has_memory);
/* For an arena whose memory is all there, or is never touched. */
void cache_commit_all(Cache *cache);

/* Has the free pages released. */
void cache_trim(Cache *cache);
/* Has all that is absent released again, since a client that reads late can fault a page back in. */
void cache_sweep(Cache *cache);
/* Begins to clear what removed models and evicted slices have left in the arena. Resident slices stay. */
void cache_scrub(Cache *cache);
bool cache_is_scrubbing(const Cache *cache);

/* ---- Models. They share a slice when they list the same extent of the same file. ---- */

typedef struct {
    uint64_t resident_bytes;
    uint64_t pinned_bytes;  /* of slices that are in the arena */
    uint64_t pending_bytes; /* pinned or asked for, and still to be read */
    bool is_mapped;
} CacheModelStats;

typedef struct {
    uint32_t n_parts, n_resident;
    bool pinned;
    float chance; /* of being chosen at its group's next turn, summed over clients */
} ExpertUsage;

/* Experts to read in the background. The cache takes over the arrays. */
typedef struct {
    uint32_t *experts; /* distinct, and the most wanted first */
    size_t n_experts;
    uint64_t bytes;
    float *shares;    /* by expert of the model: the share of tokens that may choose it */
    bool only_in_use; /* Each part of a group waits until a client has asked for it. */
} LoadPlan;

/* `directory` is zeroed and has an entry per slice. It and `layout` must last until the hook `model_gone`.
 * NULL when out of memory. */
Model *cache_model_new(Cache *cache, const Layout *layout, const uint64_t *file_ids,
                       DirectoryEntry *directory, void *userdata);
/* It must have no clients. */
void cache_model_remove(Model *model);

/* Bytes that were read under another version of the file will be dropped. Returns whether it is new. */
bool cache_model_note_version(Model *model, size_t file, uint64_t version);
/* Whether its directory may still show such bytes. A new client must not see it until this is false. */
bool cache_model_is_stale(const Model *model);

/* While its clients compute from mappings of their own, none of its slices is missed or preloaded. */
void cache_model_set_mapped(Model *model, bool is_mapped);

CacheModelStats cache_model_stats(const Model *model);
ExpertUsage cache_model_usage(Model *model, uint32_t expert);

/* Pins as many experts of this bitmap as the limit allows, and no others. Returns how many did not fit.
 * Like all background reads, theirs happen only while the model has a client. */
size_t cache_model_pin(Model *model, const uint64_t *experts);
const uint64_t *cache_model_pins(const Model *model);
/* Replaces the model's earlier plan of that kind. One that a user `asked` for outranks all that lies idle,
 * and may evict what others use. */
void cache_model_load(Model *model, LoadPlan plan, bool asked);
void cache_model_cancel_loads(Model *model);
/* Evicts the parts that are neither pinned nor in a request, and returns their bytes. */
uint64_t cache_model_evict(Model *model, uint32_t expert);

/* ---- Clients. A CacheClient is one client's use of one model, and has at most one request.
 *
 * A request goes through stages, one per part (say gate, up, down). The current stage's slices are leased and
 * later ones only reserved. The client can finish with any leased slice the moment it is resident, so waiting
 * for room never deadlocks, and an arena of one slice is enough. ---- */

/* How much one device should be given to do. Its address stands for the device. */
typedef struct {
    uint64_t window; /* the bytes to keep in flight */
    uint64_t piece;  /* the usual size of one read, in whole units */
} ReadLimits;

/* One routing decision. */
typedef struct {
    uint32_t group, n_tokens;
    const uint32_t *experts, *parts;
    const uint32_t *uses; /* tokens per expert; NULL means one each */
    size_t n_experts, n_parts;
} Step;

/* `devices` has an entry for each file, NULL for those in memory. The limits may change between calls, and
 * must outlive the client and its reads. NULL when out of memory. */
CacheClient *cache_client_new(Model *model, const ReadLimits *const *devices, void *userdata);
void cache_client_free(CacheClient *client);

/* Feeds the policy. Returns false for a step that only names further parts of the last decision. */
bool cache_client_observe(CacheClient *client, const Step *step);
/* How many parts of the step's expert number `index` the client would miss now. */
uint32_t cache_client_misses(const CacheClient *client, const Step *step, size_t index);
/* Replaces the slices that the client expects to need next. They are read after those of its request, and are
 * forgotten at its next step in that group. For guesses, `chances` has one from 0 to 1 for each expert. */
void cache_client_prefetch(CacheClient *client, const Step *step, const float *chances);

/* Of slices that were read on a guess. */
typedef struct {
    uint64_t used, wasted;
} GuessCounts;

/* What has become of the client's guesses since the last call. */
GuessCounts cache_client_take_guesses(CacheClient *client);

/* Replaces the client's request. It returns false when out of memory. */
bool cache_request_begin(CacheClient *client, const Step *step);
/* Leases all stages of a new request at once, so that its client need not advance. Holding more than one
 * stage could deadlock, so the request is broken up into stages again by a lack of room, the loss of a held
 * slice, an error, or any other call that changes it. One that would read too much ahead stays in stages. */
void cache_request_lease_whole(CacheClient *client);
/* How many slices of a whole request are not in the directory, which never rises. It is -1 once the request
 * has been broken up, and the client must then advance it. */
int cache_request_awaited(const CacheClient *client);
/* Moves on to `stage`, releases those experts of it, and takes revoked holds again. It returns -ERANGE if
 * the stage is past or does not exist, and -EINVAL for an expert that is not in the request. */
int cache_request_advance(CacheClient *client, size_t stage, const uint32_t *released, size_t n_released);
void cache_request_end(CacheClient *client);

/* Whether the client has anything to do: a slice to compute, an error to hear of, or nothing to wait for. */
bool cache_request_is_ready(const CacheClient *client);
/* The errno that made the cache give up on the request, or 0. EFBIG means that a slice can never fit. */
int cache_request_error(const CacheClient *client);

typedef struct {
    uint64_t held_blocks; /* the bytes of arena that it keeps from others */
    uint64_t progress_at; /* when a device that it waits for last finished a read */
    bool lacks_room;      /* a slice of its current stage has found none */
    bool starved;         /* for that reason it has nothing to compute, and nothing on the way */
} RequestStatus;

RequestStatus cache_request_status(const CacheClient *client);
/* Drops the request's holds until it next advances. Generations keep the client correct. */
void cache_request_revoke(CacheClient *client);
/* While a client yields, it only reserves its current stage, and reads after other clients' demands. */
void cache_client_set_yielding(CacheClient *client, bool yielding);

/* ---- Reads ---- */

/* This bounds one device's pieces when slices are tiny, and so the ring that it needs. */
#define MOST_PIECES_IN_FLIGHT 128
/* A client that has read within this time will probably read again. It spans some layers without a miss. */
#define RECENT_READ (100 * MILLISECOND)

/* The most pressing first. */
typedef enum { READ_DEMAND, READ_AHEAD, READ_GUESS, READ_BACKGROUND } ReadClass;

/* One piece of a slice. */
typedef struct {
    void *client; /* the userdata of the client whose descriptor to use */
    uint32_t file;
    uint64_t file_offset, arena_offset, length; /* in whole units */
    uint64_t needed;                            /* the file may end after this many of the bytes */
    ReadClass class;
    bool starts_slice;

    /* These are the cache's own. */
    struct Slice *slice;
    struct ReadQueue *queue; /* NULL once it is abandoned */
    uint64_t request_id;
} CacheRead;

/* It returns false if there is nothing to read until something changes. `now` is in nanoseconds. */
bool cache_next_read(Cache *cache, uint64_t now, CacheRead *ret);
/* Stops waiting for a read that may never end. Its slice will be read again into another block, and this one
 * stays taken until cache_read_done(). It returns false when out of memory. */
bool cache_read_abandon(Cache *cache, CacheRead *read);
/* The slice is published once all its pieces have succeeded. */
void cache_read_done(Cache *cache, const CacheRead *read, int error, uint64_t now);
