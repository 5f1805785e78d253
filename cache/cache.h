/* Decides what to read next, and for whom. It does no I/O: the caller pulls reads and reports their end.
 *
 * A CacheClient is one client's use of one model, and has at most one request. A request goes through stages,
 * one per part (say gate, up, down). The current stage's slices are leased and later ones only reserved.
 * The client can finish with any leased slice the moment it is resident, so waiting for room never
 * deadlocks, and an arena of one slice is enough. */
#pragma once

#include "cache/store.h"

typedef enum { HOLD_NONE, HOLD_RESERVATION, HOLD_LEASE } Hold;

typedef struct {
    const SliceRef *ref;
    uint8_t hold;
    bool released;
    bool charged; /* this request's read brought it in */
} RequestItem;

typedef struct {
    uint64_t id;        /* 0 when there is no request */
    RequestItem *items; /* by stage, then expert */
    size_t n_items, capacity, stage_size;
    size_t stage;
    size_t cursor;                     /* earlier items need no read */
    uint64_t stage_bytes, later_bytes; /* charged and not yet released */
    bool revoked;
    int error; /* the errno that made the cache give up on it */
} CacheRequest;

typedef struct CacheClient CacheClient;
struct CacheClient {
    Model *model;
    Policy *policy;
    CacheRequest request;
    TAILQ_ENTRY(CacheClient) in_turn;
    LIST_ENTRY(CacheClient) in_model;
    void *userdata;
};

typedef struct {
    Store store;
    uint64_t budget;                 /* the allocator's capacity grows to this as the caller commits memory */
    TAILQ_HEAD(, CacheClient) turns; /* those with a request; the first is served next */
    uint64_t last_request_id;
    bool short_of_room; /* at the last cache_next_read(), a slice of someone's current stage found none */
} Cache;

typedef struct {
    Slice *slice;
    CacheClient *client; /* valid only until the cache is next changed */
    uint32_t file;       /* in the client's catalog */
    uint64_t request_id; /* 0 for an background */
} CacheRead;

static inline bool cache_is_growing(const Cache *cache) {
    return cache->store.allocator.capacity < cache->budget;
}

void cache_init(Cache *cache, uint64_t budget);
void cache_deinit(Cache *cache);

CacheClient *cache_client_new(Model *model);
void cache_client_free(Cache *cache, CacheClient *client);

/* Feeds the policy, once for each decision. */
void cache_client_observe(Cache *cache, CacheClient *client, const Step *step);
size_t cache_client_count_absent(const CacheClient *client, const Step *step);

/* Replaces the client's request. False when out of memory. */
bool request_begin(Cache *cache, CacheClient *client, const Step *step);
/* Moves on to `stage` if it is later, releases those experts of it, and restores revoked holds. */
void request_advance(CacheRequest *request, size_t stage, const uint32_t *released, size_t n_released);
/* Whether the client has anything to do: a slice to compute, an error to hear of, or nothing to wait for. */
bool request_is_ready(const CacheRequest *request);
/* Drops the holds of a client that has stopped. Generations keep it correct if it resumes. */
void request_revoke(CacheRequest *request);
void request_end(Cache *cache, CacheClient *client);
/* Needed after slices were evicted regardless of leases. */
void cache_settle(Cache *cache);

/* For a slice that is held at least as firmly as `least`.
 * False if there is nothing to read, or no room until something changes. */
bool cache_next_read(Cache *cache, Hold least, CacheRead *ret);
void cache_read_done(Cache *cache, const CacheRead *read, int error);
