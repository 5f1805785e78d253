#include "cache/queues.h"

#include <stdlib.h>

#include "cache/requests.h"
#include "cache/store.h"

bool queues_attach(Cache *cache, ReadOwner *owner, const ReadLimits *device) {
    ReadQueue *queue;

    TAILQ_FOREACH (queue, &cache->queues, link)
        if (queue->limits == device)
            break;
    if (!queue) {
        queue = calloc(1, sizeof(*queue));
        if (!queue)
            return false;
        queue->limits = device;
        TAILQ_INIT(&queue->owners);
        TAILQ_INSERT_TAIL(&cache->queues, queue, link);
    }
    owner->queue = queue;
    owner->served = queue->clock;
    TAILQ_INSERT_TAIL(&queue->owners, owner, in_queue);
    return true;
}

static void free_if_unused(Cache *cache, ReadQueue *queue) {
    if (queue->n_in_flight || !TAILQ_EMPTY(&queue->owners))
        return;
    TAILQ_REMOVE(&cache->queues, queue, link);
    free(queue);
}

void queues_detach(Cache *cache, ReadOwner *owner) {
    TAILQ_REMOVE(&owner->queue->owners, owner, in_queue);
    free_if_unused(cache, owner->queue);
}

void queues_issue(ReadOwner *owner, const SliceRef *ref, ReadClass class, uint64_t now, CacheRead *ret) {
    ReadQueue *queue = owner->queue;
    Slice *slice = ref->slice;
    uint64_t left = slice_read_size(slice) - slice->issued, piece = queue->limits->piece;
    /* A short rest is not worth a read of its own. */
    uint64_t length = left <= piece + piece / 2 ? left : piece;

    *ret = (CacheRead){
        .client = owner->client->userdata,
        .file = ref_file(ref),
        .file_offset = align_down(slice->offset, READ_UNIT) + slice->issued,
        .arena_offset = slice->block->offset + slice->issued,
        .length = length,
        .needed = MIN(length, slice_data_size(slice) - slice->issued),
        .class = class,
        .starts_slice = !slice->issued,
        .slice = slice,
        .queue = queue,
    };
    slice->issued += (uint32_t)length;
    queue->busy_blocks += slice->n_in_flight++ ? 0 : slice_block_size(slice);
    queue->n_in_flight++;
    queue->bytes_in_flight += length;
    queue->background_bytes += class == READ_BACKGROUND ? length : 0;
    queue->guess_bytes += class == READ_GUESS ? length : 0;
    *(class == READ_BACKGROUND ? &queue->background_at : &queue->demand_at) = now;
}

static void leave_queue(ReadQueue *queue, const CacheRead *read) {
    const Slice *slice = read->slice;

    queue->n_in_flight--;
    queue->bytes_in_flight -= read->length;
    queue->background_bytes -= read->class == READ_BACKGROUND ? read->length : 0;
    queue->guess_bytes -= read->class == READ_GUESS ? read->length : 0;
    queue->busy_blocks -= slice->n_in_flight - slice->n_abandoned == 1 ? slice_block_size(slice) : 0;
}

bool cache_read_abandon(Cache *cache, CacheRead *read) {
    if (!read->slice->n_abandoned && !store_replace(cache, read->slice))
        return false;
    leave_queue(read->queue, read);
    free_if_unused(cache, read->queue);
    read->slice->n_abandoned++;
    read->queue = NULL;
    return true;
}

void cache_read_done(Cache *cache, const CacheRead *read, int error, uint64_t now) {
    ReadQueue *queue = read->queue;
    const ReadOwner *owner;

    if (!queue) {
        read->slice->n_abandoned--;
        store_transfer_done(cache, read->slice, false);
        return;
    }
    leave_queue(queue, read);
    queue->progress_at = now;
    queue->demand_at = read->class == READ_BACKGROUND ? queue->demand_at : now;
    store_transfer_done(cache, read->slice, !error);

    /* Others who wait for the slice try again, through their own descriptors. */
    if (error && read->request_id)
        TAILQ_FOREACH (owner, &queue->owners, in_queue)
            if (owner->client->request.id == read->request_id)
                request_fail(owner->client, error);
    free_if_unused(cache, queue);
}
