/* The cache's objects and their rules. cache_is_sane() checks the rules that hold between calls.
 *
 * A Slice stands for bytes of a file, and is shared by every model that lists the same extent. Its states:
 *
 *     ABSENT --placed--> LOADING --every piece read--> RESIDENT --evicted--> ABSENT
 *                           \--failed or evicted--> ABSENT   \--> MOVING --copied--> RESIDENT
 *
 * 1. A slice has a block unless it is ABSENT. It is in its models' directories exactly while RESIDENT.
 * 2. A slice with a piece in flight is never evicted or freed, since the kernel may be writing to its block.
 *    If it must go, it is doomed, and goes when the last piece ends. The same goes for a move.
 * 3. A leased slice is never evicted for another. Leases are taken whether or not the slice is there yet.
 * 4. A reserved slice is evicted only when a client is waiting for room, and as a last resort.
 * 5. A pinned slice is never evicted for another, but it may be moved.
 * 6. Holds and pins give way to a new version of the file, and to a shrinking arena. While it is too small
 *    for all pins, 5 holds only for as many as it has room for. */
#pragma once

#include "base/macros.h"
#include "cache/allocator.h"
#include "cache/policy.h"
#include "proto/bounds.h"

typedef struct Slice Slice;
typedef struct SliceRef SliceRef;
typedef struct ReadQueue ReadQueue;

typedef struct File {
    uint64_t id, version;
    size_t n_refs;              /* of models and slices */
    void *slices;               /* a tsearch() tree */
    TAILQ_HEAD(, Slice) placed; /* the oldest first, so those of older versions are at the front */
    bool is_stale;              /* it is in the cache's `stale_files` */
    LIST_ENTRY(File) in_stale;
} File;

typedef enum { SLICE_ABSENT, SLICE_LOADING, SLICE_MOVING, SLICE_RESIDENT } SliceState;

struct Slice {
    File *file;
    uint64_t offset;
    uint32_t length;
    uint8_t state, n_refs;
    uint8_t expected; /* its chance in a prefetch, as 0 to 255 */
    bool doomed : 1;
    bool failed : 1; /* a read failed since it was last placed */
    bool shared : 1; /* it is in its file's tree */
    uint32_t n_leases, n_reservations, n_pins, n_in_flight;
    uint32_t n_abandoned; /* of the pieces in flight */
    uint32_t issued;      /* the bytes of its block that pieces have covered or are covering */
    uint64_t version;     /* of the file, when the slice was placed */
    float worth;
    uint32_t priced_in; /* the cache's `price_round` in which `worth` was worked out */
    Block *block;
    SliceRef *refs;
    TAILQ_ENTRY(Slice) in_file;
};

/* A slice's place in one model. It is linked to its slice when first needed, so opening a model is quick. */
struct SliceRef {
    Slice *slice; /* NULL until linked */
    Model *model;
    SliceRef *next;    /* of the same slice */
    SliceRef *earlier; /* of the same model, in the order of linking */
    uint32_t expert;
    uint16_t group;
    uint8_t part;
    bool pinned;
};

/* Reads that nobody is waiting for, the most pressing first. */
typedef enum {
    BACKGROUND_PINS,
    BACKGROUND_LOAD,
    BACKGROUND_WARM,
    BACKGROUND_PRELOAD,
    N_BACKGROUND_KINDS
} BackgroundKind;

/* A search for room, which may take several turns. */
typedef struct {
    uint64_t n_blocks;    /* passed so far */
    bool met_hold;        /* one of them must stay only for a while */
    const Model *loading; /* unless NULL, the slices of its load must stay */
    float price_limit;    /* unless 0, so must those that are worth this much */
} RoomSearch;

typedef struct {
    size_t index; /* in a list of experts */
    uint32_t part;
} ListPosition;

typedef struct {
    uint32_t *order; /* of experts; NULL for all, in their own order */
    size_t n;
    ListPosition next;      /* every piece of the slices before this has been issued */
    ListPosition settled;   /* and those before this have ended */
    uint64_t pending_bytes; /* from `settled` on; only a load keeps count */
    uint64_t *listed;       /* of a load: `order`, as a bitmap */
    RoomSearch search;
    bool only_in_use;
    bool started; /* this job has issued a piece of the slice at `next` */
} Background;

/* Something for the prior to learn: a departed client's policy, or else shares. */
typedef struct PriorUpdate {
    STAILQ_ENTRY(PriorUpdate) link;
    Model *model;
    Policy *departed;
    float *shares;
    uint32_t next_group;
} PriorUpdate;

struct Model {
    Cache *cache;
    const Layout *layout;
    DirectoryEntry *directory;
    void *userdata;
    TAILQ_ENTRY(Model) link; /* in the cache's `models`, or in `removed` */

    File **files;
    SliceRef *refs; /* by slice number */
    SliceRef *last_linked;
    uint16_t *resident_parts; /* by expert, a bit for each part in the directory */
    uint64_t resident_bytes, pinned_resident_bytes;

    uint64_t *pins;         /* a bitmap of experts */
    uint64_t *pins_applied; /* as the refs have it; it catches up from `pins_cursor`, a word */
    size_t pins_cursor;
    uint64_t pinned_bytes, pinned_blocks; /* of `pins` */
    bool pins_lost;                       /* a pinned slice may be absent, and is to be read */

    TAILQ_HEAD(, CacheClient) clients; /* the last to make a decision first */
    LIST_HEAD(, CacheClient) by_age; /* the same, the newest first; its descriptors serve background reads */
    Prior *prior;
    size_t n_prior_updates;
    uint16_t *parts_in_use; /* by group: bits for the parts asked for since it last had no client */
    uint64_t bytes_in_use;  /* of those parts */
    Background background[N_BACKGROUND_KINDS];
    bool is_mapped;
    bool is_busy; /* it is in the cache's `busy` */
    TAILQ_ENTRY(Model) in_busy;
};

typedef enum { HOLD_NONE, HOLD_RESERVATION, HOLD_LEASE } Hold;

typedef struct {
    SliceRef *ref; /* NULL for a slice in memory */
    uint8_t hold;
    bool later;   /* it is not of the current stage */
    bool charged; /* this request's read brought it in */
} RequestItem;

/* Items are numbered by stage, then expert. Only a window of them, from `first` to `end`, is held and read,
 * so that no call is long however large the request. */
#define REQUEST_WINDOW 1024

typedef struct {
    uint64_t id; /* 0 when there is no request */
    uint32_t group, parts[MAX_PARTS];
    uint32_t *experts;
    uint64_t *released;  /* a bitmap of the current stage */
    RequestItem *window; /* a ring */
    size_t experts_capacity, released_capacity, window_capacity;
    size_t stage_size, n_items, stage, first, end;
    uint64_t stage_bytes, later_bytes; /* charged and not yet released */
    uint64_t epoch;                    /* the cache's, when the holds were last worked out */
    bool revoked;
    bool is_whole; /* later stages are leased too */
    int error;
} CacheRequest;

typedef struct {
    SliceRef *ref;
    float chance;
    bool was_placed; /* this prefetch began its read */
} PrefetchItem;

typedef struct {
    PrefetchItem *items; /* in the order of reading */
    size_t n_items, capacity;
    uint32_t group;
    bool is_certain;
    uint64_t blocks; /* the bytes of arena that its slices take */
    double made_at;  /* in the policies' time */
} Prefetch;

/* One client's share of one device. */
typedef struct ReadOwner {
    CacheClient *client;
    ReadQueue *queue;
    TAILQ_ENTRY(ReadOwner) in_queue;
    size_t cursor;          /* earlier items of the request need no read from this device */
    size_t prefetch_cursor; /* the same for the prefetch */
    uint64_t served;        /* bytes, on the queue's clock */
    uint64_t active_at;     /* its last demand read */
    RoomSearch search;
    bool lacks_room; /* it is in the cache's `line` */
    TAILQ_ENTRY(ReadOwner) in_line;
} ReadOwner;

struct ReadQueue {
    const ReadLimits *limits;
    TAILQ_ENTRY(ReadQueue) link;
    TAILQ_HEAD(, ReadOwner) owners;
    uint32_t n_in_flight;
    uint64_t bytes_in_flight, background_bytes, guess_bytes;
    uint64_t busy_blocks; /* the bytes of arena that its reads keep from being evicted */
    uint64_t clock;       /* the most bytes that any owner has been served */
    uint64_t demand_at, background_at, progress_at;
};

struct CacheClient {
    Model *model;
    TAILQ_ENTRY(CacheClient) in_model;
    LIST_ENTRY(CacheClient) in_age;
    void *userdata;
    Policy *policy;
    uint32_t decided_group, decided_parts; /* of its last decision; the parts are bits */
    CacheRequest request;
    bool yielding;

    ReadOwner *owners;
    size_t n_owners;
    ReadOwner **owner_of_file;

    Prefetch prefetch;
    TAILQ_ENTRY(CacheClient) in_prefetching; /* while that has items */
    GuessCounts guesses;
};

typedef struct {
    bool under_way;   /* between the allocator's marks at the front and the back */
    uint64_t skipped; /* the bytes of the gaps that this pass has left among the pins */
    Block *source;    /* the old block of the MOVING slice, if there is one */
    uint64_t copied;
} Compaction;

/* Segments grow to keep within this, since all are sorted in one turn. */
#define MOST_SEGMENTS 4096

/* An aligned part of the arena, which is the unit in which memory is chosen for release. */
typedef struct {
    double cost;      /* of losing all that lies in it */
    uint64_t present; /* its memory */
    uint64_t to_give; /* how much of that is still to be released */
    bool is_being_read;
} Segment;

typedef struct {
    enum { RECLAIM_IDLE, RECLAIM_SURVEY, RECLAIM_RELEASE } phase;
    uint64_t segment_size, n_segments;
    uint64_t grouped_for;   /* the size of segment that the models' slices asked for at the last look */
    uint64_t surveyed_from; /* the walk goes from the arena's end to its start */
    bool has_released;      /* in this round */
    bool regroups;          /* this round releases every partial segment, whatever the arena's size */
    bool must_regroup;
    Bin to_release, to_sweep; /* changing blocks that cache_next_release() has yet to hand out */
    bool trims;
    bool is_trimmed; /* no commit has begun since the last trim */
    bool is_cut_up;  /* a release has left memory on both its sides since the last regrouping */
    bool is_unused;  /* no model has a client */
    bool scrubs;
    uint64_t scrubbed_to; /* an offset in the arena */
    Segment segments[MOST_SEGMENTS];
} Reclaim;

typedef struct {
    bool is_resting;    /* no device has read for a client for a while */
    bool expects_reads; /* there has been a demand read since the last trim */
} Growth;

struct Cache {
    CacheHooks hooks;
    char *arena;
    Allocator allocator;
    uint64_t arena_limit, arena_size, arena_least; /* as in ArenaSizes */
    uint64_t page_size;
    Growth growth;
    uint64_t largest_block; /* of any model, as of this turn */
    bool preload;

    TAILQ_HEAD(, Model) models, removed;
    TAILQ_HEAD(, Model) busy; /* those that may have background reads to do; the first is served next */
    STAILQ_HEAD(, PriorUpdate) prior_updates;
    void *files; /* a tsearch() tree */
    LIST_HEAD(, File) stale_files;
    size_t n_linked;

    TAILQ_HEAD(, ReadQueue) queues;
    TAILQ_HEAD(, ReadOwner) line; /* demand reads that wait for room, the longest waiting first */
    uint64_t line_moved_at, line_open_until;
    TAILQ_HEAD(, CacheClient) prefetching; /* the oldest prefetch first */
    uint64_t last_request_id;
    uint64_t epoch; /* grows whenever a held slice leaves the directories */

    uint32_t price_round; /* grows with each turn and each decision */
    double tokens;        /* the policies' time */
    bool pins_changed;    /* some model's `pins_applied` may be behind */
    bool pins_scattered;  /* they may not all be at the front */
    bool pins_give_way;
    uint64_t pin_room;      /* the bytes of arena that they may keep from other slices */
    uint64_t pinned_placed; /* and those that they have */
    Compaction compaction;
    CacheNeeds needs;
    uint64_t resident_bytes, pinned_blocks, evictions, compacted_bytes;
    Reclaim reclaim;
};

static inline uint64_t cache_committed(const Cache *cache) {
    return cache->allocator.bytes[BLOCK_HOLE] + cache->allocator.bytes[BLOCK_TAKEN];
}

static inline bool cache_may_grow(const Cache *cache) {
    return cache_committed(cache) < cache->arena_size;
}

static inline uint64_t cache_excess(const Cache *cache) {
    return cache_committed(cache) - MIN(cache_committed(cache), cache->arena_size);
}

static inline uint64_t cache_unpinned(const Cache *cache) {
    return cache->arena_size - MIN(cache->arena_size, MIN(cache->pinned_blocks, cache->pin_room));
}

/* A prefetch covers no more of the arena than this, and a streaming client's request may read as far ahead.
 * That leaves half for the slices that the policy would keep. */
static inline uint64_t cache_prefetch_room(const Cache *cache) {
    return cache_unpinned(cache) / 4;
}

static inline void cache_need_memory(Cache *cache, MemoryNeed need) {
    cache->needs.memory = MAX(cache->needs.memory, need);
}

static inline uint64_t slice_block_size(const Slice *slice) {
    return block_size_of(slice->length);
}

/* The bytes of its block up to its own last one. */
static inline uint64_t slice_data_size(const Slice *slice) {
    return slice->offset % READ_UNIT + slice->length;
}

/* The bytes of its block that are read: whole units, up to the one with its last byte. */
static inline uint64_t slice_read_size(const Slice *slice) {
    return align_up(slice_data_size(slice), READ_UNIT);
}

/* Whether it has a block, and a piece that nobody has issued. */
static inline bool slice_is_partial(const Slice *slice) {
    return slice->state == SLICE_LOADING && !slice->doomed && slice->issued < slice_read_size(slice);
}

static inline bool slice_needs_read(const Slice *slice) {
    return slice->state == SLICE_ABSENT || slice_is_partial(slice);
}

/* `expert` is of the group. */
static inline bool model_has_in_memory(const Model *model, uint32_t group, uint32_t part, uint32_t expert) {
    const Layout *layout = model->layout;

    return layout->experts[layout->groups[group].first_expert + expert].parts_in_memory >> part & 1;
}

static inline uint32_t ref_file(const SliceRef *ref) {
    return ref->model->layout->extents[ref - ref->model->refs].file;
}
