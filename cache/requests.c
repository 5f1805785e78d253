#include "cache/requests.h"

#include <errno.h>
#include <string.h>

#include "base/array.h"
#include "base/bitmap.h"
#include "cache/store.h"

/* Reading further ahead of a client would gain no speed, and would push out slices that others need. It is
 * about a fast drive's window, or one slice to compute and one to read. */
#define READ_AHEAD_BYTES (32 * MIB)
#define READ_AHEAD_SLICES 2

void owner_join_line(ReadOwner *owner, uint64_t now) {
    Cache *cache = owner->client->model->cache;

    if (TAILQ_EMPTY(&cache->line))
        cache->line_moved_at = now;
    if (!owner->lacks_room)
        TAILQ_INSERT_TAIL(&cache->line, owner, in_line);
    owner->lacks_room = true;
}

void owner_leave_line(ReadOwner *owner) {
    Cache *cache = owner->client->model->cache;

    if (!owner->lacks_room)
        return;
    TAILQ_REMOVE(&cache->line, owner, in_line);
    owner->lacks_room = false;
    /* Those behind it may have been passed over earlier in this turn. */
    cache->needs.another_turn |= !TAILQ_EMPTY(&cache->line);
}

static RequestItem *item_at(const CacheRequest *request, size_t number) {
    return &request->window[number % REQUEST_WINDOW];
}

static size_t stage_end(const CacheRequest *request) {
    return (request->stage + 1) * request->stage_size;
}

static Hold hold_wanted(const CacheClient *client, size_t number) {
    const CacheRequest *request = &client->request;

    if (!request->id || request->revoked || request->error || number < request->stage * request->stage_size)
        return HOLD_NONE;
    if (number >= stage_end(request))
        return request->is_whole ? HOLD_LEASE : client->yielding ? HOLD_NONE : HOLD_RESERVATION;
    if (bitmap_has(request->released, number - request->stage * request->stage_size))
        return HOLD_NONE;
    return client->yielding ? HOLD_RESERVATION : HOLD_LEASE;
}

/* Adds the item to its slice's and its request's sums, or with a `sign` of -1 takes it out. */
static void item_count(CacheRequest *request, const RequestItem *item, int sign) {
    Slice *slice = item->ref->slice;

    slice->n_leases += (uint32_t)(item->hold == HOLD_LEASE ? sign : 0);
    slice->n_reservations += (uint32_t)(item->hold == HOLD_RESERVATION ? sign : 0);
    if (item->charged)
        *(item->later ? &request->later_bytes : &request->stage_bytes) += (uint64_t)sign * slice->length;
}

static void item_update(CacheClient *client, size_t number) {
    CacheRequest *request = &client->request;
    RequestItem *item = item_at(request, number);

    if (!item->ref)
        return;
    item_count(request, item, -1);
    item->hold = (uint8_t)hold_wanted(client, number);
    item->later = number >= stage_end(request);
    item->charged &= item->hold != HOLD_NONE && item->ref->slice->state != SLICE_ABSENT;
    item_count(request, item, 1);
}

/* Works out every hold from the stage and the flags, and looks for reads from the start again. */
static void request_settle(CacheClient *client) {
    CacheRequest *request = &client->request;

    request->is_whole = false;
    for (size_t number = request->first; number < request->end; number++)
        item_update(client, number);
    for (size_t i = 0; i < client->n_owners; i++)
        client->owners[i].cursor = 0;
    request->epoch = client->model->cache->epoch;
}

static void leave_lines(CacheClient *client) {
    for (size_t i = 0; i < client->n_owners; i++)
        owner_leave_line(&client->owners[i]);
}

void request_fail(CacheClient *client, int error) {
    client->request.error = error;
    request_settle(client);
    leave_lines(client);
}

/* Items that leave the window hold nothing by now. */
static void slide_window(CacheClient *client) {
    CacheRequest *request = &client->request;
    size_t stage_start = request->stage * request->stage_size;

    request->first = MAX(request->first, stage_start);
    while (request->first < stage_end(request) && bitmap_has(request->released, request->first - stage_start))
        request->first++;
    request->end = MAX(request->end, request->first);

    while (request->end < MIN(request->first + REQUEST_WINDOW, request->n_items)) {
        size_t number = request->end++;
        uint32_t part = request->parts[number / request->stage_size];
        uint32_t expert = request->experts[number % request->stage_size];
        bool in_memory = model_has_in_memory(client->model, request->group, part, expert);
        SliceRef *ref = in_memory ? NULL : store_link(client->model, request->group, part, expert);

        *item_at(request, number) = (RequestItem){.ref = ref};
        item_update(client, number);
        if (!ref && !in_memory && !request->error)
            request_fail(client, ENOMEM);
    }
}

bool cache_request_begin(CacheClient *client, const Step *step) {
    CacheRequest *request = &client->request;
    size_t n_items = step->n_parts * step->n_experts, words = bitmap_words(step->n_experts);

    cache_request_end(client);
    if (!RESERVE(request->experts, request->experts_capacity, step->n_experts) ||
        !RESERVE(request->released, request->released_capacity, words) ||
        !RESERVE(request->window, request->window_capacity, MIN(n_items, REQUEST_WINDOW)))
        return false;
    memcpy(request->experts, step->experts, step->n_experts * sizeof(uint32_t));
    memcpy(request->parts, step->parts, step->n_parts * sizeof(uint32_t));
    memset(request->released, 0, words * sizeof(uint64_t));
    request->id = ++client->model->cache->last_request_id;
    request->group = step->group;
    request->stage_size = step->n_experts;
    request->n_items = n_items;
    request->stage = request->first = request->end = 0;
    request->revoked = false;
    request_settle(client);
    slide_window(client);
    return true;
}

static bool is_awaited(const RequestItem *item) {
    return item->ref && item->ref->slice->state != SLICE_RESIDENT;
}

void cache_request_lease_whole(CacheClient *client) {
    CacheRequest *request = &client->request;
    uint64_t to_read = 0;

    if (request->end < request->n_items || request->error || client->yielding)
        return;
    for (const RequestItem *item = request->window; item < request->window + request->n_items; item++)
        to_read += is_awaited(item) ? item->ref->slice->length : 0;
    request->is_whole = to_read < READ_AHEAD_BYTES;
    for (size_t number = request->stage_size; number < request->n_items; number++)
        item_update(client, number);
}

int cache_request_awaited(const CacheClient *client) {
    const CacheRequest *request = &client->request;
    int n = 0;

    if (!request->is_whole || request->epoch != client->model->cache->epoch)
        return -1;
    for (const RequestItem *item = request->window; item < request->window + request->n_items; item++)
        n += is_awaited(item);
    return n;
}

bool requests_break_up(Cache *cache) {
    bool found = false;
    const ReadQueue *queue;
    const ReadOwner *owner;

    TAILQ_FOREACH (queue, &cache->queues, link)
        TAILQ_FOREACH (owner, &queue->owners, in_queue)
            if (owner->client->request.is_whole) {
                request_settle(owner->client);
                found = true;
            }
    return found;
}

int cache_request_advance(CacheClient *client, size_t stage, const uint32_t *released, size_t n_released) {
    CacheRequest *request = &client->request;

    if (!request->id || stage < request->stage || stage * request->stage_size >= request->n_items)
        return -ERANGE;
    for (size_t i = 0; i < n_released; i++)
        if (released[i] >= request->stage_size || i == MAX_EXPERTS)
            return -EINVAL;

    if (stage > request->stage)
        memset(request->released, 0, bitmap_words(request->stage_size) * sizeof(uint64_t));
    if (stage > request->stage || request->revoked || request->is_whole) {
        request->stage = stage;
        request->revoked = false;
        request_settle(client);
    }
    for (size_t i = 0; i < n_released; i++) {
        size_t number = stage * request->stage_size + released[i];

        bitmap_add(request->released, released[i]);
        if (number >= request->first && number < request->end)
            item_update(client, number);
    }
    slide_window(client);
    return 0;
}

void cache_request_end(CacheClient *client) {
    if (!client->request.id)
        return;
    client->request.id = 0;
    client->request.error = 0;
    request_settle(client);
    leave_lines(client);
}

void cache_request_revoke(CacheClient *client) {
    client->request.revoked = true;
    request_settle(client);
    leave_lines(client);
}

void cache_client_set_yielding(CacheClient *client, bool yielding) {
    if (client->yielding == yielding)
        return;
    client->yielding = yielding;
    if (client->request.id)
        request_settle(client);
}

int cache_request_error(const CacheClient *client) {
    return client->request.error;
}

bool cache_request_is_ready(const CacheClient *client) {
    const CacheRequest *request = &client->request;
    bool awaits_a_slice = false;

    for (size_t number = request->first; request->id && number < MIN(request->end, stage_end(request));
         number++) {
        const RequestItem *item = item_at(request, number);

        if (item->hold == HOLD_NONE)
            continue;
        if (item->ref->slice->state == SLICE_RESIDENT)
            return true;
        awaits_a_slice = true;
    }
    return !awaits_a_slice;
}

RequestStatus cache_request_status(const CacheClient *client) {
    const CacheRequest *request = &client->request;
    RequestStatus status = {0};
    bool has_a_slice = false;

    for (size_t number = request->first; request->id && number < request->end; number++) {
        const RequestItem *item = item_at(request, number);

        if (item->hold == HOLD_NONE)
            continue;

        const Slice *slice = item->ref->slice;
        const ReadOwner *owner = client->owner_of_file[ref_file(item->ref)];
        status.held_blocks += slice->block && !slice->n_pins ? slice->block->size : 0;
        if (item->later)
            continue;
        has_a_slice |= slice->block != NULL;
        status.lacks_room |= owner->lacks_room;
        if (slice->state != SLICE_RESIDENT)
            status.progress_at = MAX(status.progress_at, owner->queue->progress_at);
    }
    status.starved = status.lacks_room && !has_a_slice;
    return status;
}

bool owner_reads(const ReadOwner *owner, const SliceRef *ref) {
    return owner->client->n_owners == 1 || owner->client->owner_of_file[ref_file(ref)] == owner;
}

static WantedRead read_of(RequestItem *item) {
    return (WantedRead){item->ref, item, item->hold == HOLD_LEASE ? READ_DEMAND : READ_AHEAD};
}

/* A client that streams its layers is about to read far more, so there is nothing to save. */
static uint64_t read_ahead_limit(const CacheClient *client) {
    uint64_t limit = MAX(READ_AHEAD_BYTES, READ_AHEAD_SLICES * client->model->layout->largest_block);
    bool streams = client->prefetch.n_items && client->prefetch.is_certain;

    return streams ? MAX(limit, cache_prefetch_room(client->model->cache)) : limit;
}

/* Reads that are in flight together share the device, and may end together. So a stage of a whole request
 * begins once the earlier ones have only enough left to keep the device busy. */
static bool is_due(const ReadOwner *owner) {
    const CacheRequest *request = &owner->client->request;
    uint64_t left = 0;

    for (size_t number = 0; request->is_whole && number < owner->cursor - owner->cursor % request->stage_size;
         number++)
        left += is_awaited(item_at(request, number)) ? item_at(request, number)->ref->slice->length : 0;
    return left <= owner->queue->limits->piece;
}

WantedRead request_next_read(ReadOwner *owner) {
    CacheClient *client = owner->client;
    CacheRequest *request = &client->request;

    if (!request->id)
        return (WantedRead){0};
    if (request->epoch != client->model->cache->epoch)
        request_settle(client);
    for (owner->cursor = MAX(owner->cursor, request->first); owner->cursor < request->end; owner->cursor++) {
        RequestItem *item = item_at(request, owner->cursor);

        if (item->hold == HOLD_NONE || !slice_needs_read(item->ref->slice) || !owner_reads(owner, item->ref))
            continue;

        if (!is_due(owner))
            break;

        uint64_t ahead = request->stage_bytes + (item->later ? request->later_bytes : 0);
        return ahead < read_ahead_limit(client) || item->ref->slice->block ? read_of(item)
                                                                           : request_partial_read(owner);
    }
    return (WantedRead){0};
}

WantedRead request_partial_read(ReadOwner *owner) {
    const CacheRequest *request = &owner->client->request;

    for (size_t number = owner->cursor; number < MIN(request->end, stage_end(request)); number++) {
        RequestItem *item = item_at(request, number);

        if (item->hold != HOLD_NONE && slice_is_partial(item->ref->slice) && owner_reads(owner, item->ref))
            return read_of(item);
    }
    return (WantedRead){0};
}

void request_note_issued(CacheClient *client, RequestItem *item) {
    item_count(&client->request, item, -1);
    item->charged = true;
    item_count(&client->request, item, 1);
}
