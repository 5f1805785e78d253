#include "daemon/schedule.h"

#include "base/clock.h"
#include "cache/background.h"
#include "cache/compaction.h"
#include "daemon/server.h"
#include "daemon/stats.h"

#define COMMIT_AHEAD (16 * MIB)
/* Reads pause for compaction this long at most, in case the one in its way hangs. */
#define DRAIN_TIMEOUT (100 * MILLISECOND)
/* Longer than the gaps between one token's layers, so that warming takes no disk time from a cold client. */
#define QUIET (20 * MILLISECOND)
/* The most that a demand read finds in front of it. */
#define BACKGROUND_BYTES_IN_FLIGHT (2 * MIB)
/* Reads in flight tend to finish together, so those of later stages would delay the ones that a client waits
 * for. This much still keeps a drive busy. */
#define READ_AHEAD_IN_FLIGHT MIB

static Hold least_hold_to_read(const Reader *reader) {
    return reader->bytes_in_flight - reader->background_bytes < READ_AHEAD_IN_FLIGHT ? HOLD_RESERVATION
                                                                                     : HOLD_LEASE;
}

static void start_read(Server *server, const CacheRead *read) {
    Handle *handle = read->client->userdata;
    uint64_t bytes = reader_start(&server->reader, read, handle->sources[read->file],
                                  (ReadOwner){handle->peer->id, handle_record(handle)->id});

    stats_count(handle->peer, handle, &(Wire__Counters){.reads = 1, .bytes_read = bytes});
}

static uint64_t start_background(Server *server, uint64_t now) {
    BackgroundKind last = server->settings.preload ? BACKGROUND_PRELOAD : BACKGROUND_WARM;
    uint64_t quiet_at = server->schedule.demand_at + QUIET;
    const Reader *reader = &server->reader;
    CacheRead read;

    while (reader_has_room(reader) && reader->background_bytes < BACKGROUND_BYTES_IN_FLIGHT &&
           background_next_read(&server->cache, now >= quiet_at ? last : BACKGROUND_LOAD, &read))
        start_read(server, &read);
    return now < quiet_at && background_wait(&server->cache, last) ? quiet_at : UINT64_MAX;
}

static uint64_t start_reads(Server *server, uint64_t now) {
    Reader *reader = &server->reader;
    CacheRead read;

    while (reader_has_room(reader) && cache_next_read(&server->cache, least_hold_to_read(reader), &read))
        start_read(server, &read);
    if (reader->bytes_in_flight > reader->background_bytes || !TAILQ_EMPTY(&server->waiting))
        server->schedule.demand_at = now;
    return start_background(server, now);
}

static uint64_t tend_arena(Server *server) {
    const Cache *cache = &server->cache;
    const Allocator *allocator = &cache->store.allocator;

    if (allocator->capacity <= cache->budget)
        arena_release_above(&server->arena, cache->budget);
    /* Only background get memory ahead of need. A client's threads all stop at a barrier whenever one of them
     * loses its core, so a few waits cost it less than work in the background does. */
    if (cache->short_of_room || (server->reader.background_bytes && allocator->free_bytes < COMMIT_AHEAD))
        arena_commit_more(&server->arena, cache->budget, cache->short_of_room && !TAILQ_EMPTY(&cache->turns));
    return arena_sweep(&server->arena);
}

uint64_t schedule_work(Server *server) {
    Schedule *schedule = &server->schedule;
    Allocator *allocator = &server->cache.store.allocator;
    uint64_t usable = MIN(server->arena.committed, server->cache.budget), now = now_ns(), again = UINT64_MAX;

    if (allocator->capacity < usable)
        allocator_grow(allocator, usable);

    Compaction compaction = compaction_step(&server->cache, server->arena.memory.bytes);
    if (compaction != COMPACTION_BLOCKED)
        schedule->blocked_since = 0;
    else if (!schedule->blocked_since)
        schedule->blocked_since = now;

    if (schedule->blocked_since && now < schedule->blocked_since + DRAIN_TIMEOUT)
        again = schedule->blocked_since + DRAIN_TIMEOUT;
    else
        again = start_reads(server, now);
    reader_submit(&server->reader);

    uint64_t sweep_at = tend_arena(server);
    return compaction == COMPACTION_UNFINISHED ? now : MIN(again, sweep_at);
}

bool schedule_is_shrinking(const Server *server) {
    return server->arena.target > server->cache.budget || server->arena.releasing;
}
