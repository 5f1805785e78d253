#include "daemon/scheduler.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"
#include "daemon/base/log.h"
#include "daemon/core/daemon.h"
#include "daemon/peer/mirroring.h"
#include "daemon/peer/stats.h"

/* After this a mirror's read is left to the original, well before a client would give up on the daemon. */
#define MIRROR_READ_TIMEOUT (500 * MILLISECOND)

/* A piece, from when the cache has chosen it until the cache has been told of its end. */
typedef struct Piece {
    DeviceRead read;
    CacheRead order;
    Daemon *daemon;
    Handle *handle;
    Mirror *mirror; /* NULL if it is read from the original */
    TAILQ_ENTRY(Piece) in_awaited;
    bool is_abandoned;
} Piece;

/* The pieces that mirrors are reading, the oldest first. */
static TAILQ_HEAD(, Piece) awaited = TAILQ_HEAD_INITIALIZER(awaited);

static void note_failure(const Piece *piece) {
    const FileRead *read = &piece->read.file_read;
    Handle *handle = piece->handle;

    file_read_failure(read);
    text_copy_plain(handle->read_failure, sizeof(handle->read_failure), error_text());
    piece->daemon->reads.failed++;
    if (handle->model)
        handle->model->failed_reads++;
    /* A failing drive fails thousands of reads. */
    read->file->n_failed_reads++;
    if (powerof2(read->file->n_failed_reads))
        log_line(LOG_ERR, "%s", error_text());
}

static void send_piece(Piece *piece, bool may_use_mirror, uint64_t now) {
    const CacheRead *order = &piece->order;
    Device *device = piece->handle->devices[order->file];
    ModelFile *file = piece->handle->files[order->file];
    char *to = piece->daemon->arena.memory.bytes + order->arena_offset;
    FileRead *read = &piece->read.file_read;

    piece->read = (DeviceRead){.ended = piece->read.ended};
    *read = (FileRead){
        .file = file,
        .to = to,
        .offset = order->file_offset,
        .length = order->length,
        .needed = order->needed,
    };
    piece->mirror = may_use_mirror ? mirror_choose(read, device, now) : NULL;
    if (piece->mirror) {
        read->file = piece->mirror->copy;
        device = piece->mirror->device;
        mirror_begin_read(piece->mirror, now);
        TAILQ_INSERT_TAIL(&awaited, piece, in_awaited);
    }
    device->asked_at = now;
    device_start(device, &piece->read, now);
}

/* Returns false if the original has to read the piece. */
static bool leave_mirror(Piece *piece, uint64_t now) {
    const FileRead *read = &piece->read.file_read;
    Mirror *mirror = piece->mirror;

    if (piece->is_abandoned)
        mirror->device->n_overdue--;
    else
        TAILQ_REMOVE(&awaited, piece, in_awaited);
    if (read->error) {
        file_read_failure(read);
        mirroring_drop(mirror);
    }
    mirror->bytes_served += read->error || piece->is_abandoned ? 0 : read->length;
    mirror_end_read(mirror, now);
    return !read->error || piece->is_abandoned;
}

static uint64_t next_deadline(void) {
    return TAILQ_EMPTY(&awaited) ? NEVER : TAILQ_FIRST(&awaited)->read.mark.started_at + MIRROR_READ_TIMEOUT;
}

static void abandon_overdue_pieces(uint64_t now) {
    while (now >= next_deadline()) {
        Piece *piece = TAILQ_FIRST(&awaited);

        if (!cache_read_abandon(piece->daemon->cache, &piece->order))
            return;
        TAILQ_REMOVE(&awaited, piece, in_awaited);
        piece->is_abandoned = true;
        if (!piece->mirror->device->n_overdue++)
            piece->mirror->device->overdue_since = piece->read.mark.started_at;
    }
}

static void piece_ended(DeviceRead *read) {
    Piece *piece = CONTAINER_OF(read, Piece, read);
    Daemon *daemon = piece->daemon;
    ReadCounts *counts = &daemon->reads;

    if (piece->mirror && !leave_mirror(piece, now_ns())) {
        send_piece(piece, false, now_ns());
        return;
    }
    if (read->file_read.error && !piece->mirror)
        note_failure(piece);
    else if (piece->order.starts_slice)
        (*(read->file_read.buffered ? &counts->buffered
           : read->by_worker        ? &counts->pool
                                    : &counts->uring))++;
    stats_count(daemon, piece->handle->peer, piece->handle,
                &(Wire__Counters){.read_ns = piece->order.starts_slice ? read->read_ns : 0,
                                  .disk_ns = read->disk_ns});
    cache_read_done(daemon->cache, &piece->order, read->file_read.error,
                    read->mark.started_at + read->read_ns);
    handle_unref(piece->handle);
    free(piece);
}

static void start_piece(Daemon *daemon, const CacheRead *order, uint64_t now) {
    Handle *handle = order->client;
    const ModelFile *file = handle->files[order->file];
    int r = model_file_is_outdated(file) ? fail(ESTALE, "%s has changed since it was opened", file->path) : 0;
    Piece *piece = r < 0 ? NULL : malloc(sizeof(*piece));

    if (!piece) {
        r = r < 0 ? r : fail_no_memory();
        text_copy_plain(handle->read_failure, sizeof(handle->read_failure), error_text());
        cache_read_done(daemon->cache, order, -r, now);
        return;
    }
    *piece =
        (Piece){.read.ended = piece_ended, .order = *order, .daemon = daemon, .handle = handle_ref(handle)};
    stats_count(daemon, handle->peer, handle,
                &(Wire__Counters){.reads = order->starts_slice,
                                  .bytes_read = order->length,
                                  .guesses = order->starts_slice && order->class == READ_GUESS});
    send_piece(piece, true, now);
}

/* It returns false if it ran out of time. */
static bool start_reads(Daemon *daemon) {
    uint64_t now = now_ns(), deadline = now + TIME_PER_TURN;
    CacheRead order;

    for (bool had_demand = false; now < deadline && cache_next_read(daemon->cache, now, &order);
         now = now_ns()) {
        /* The device can work on the demand reads while room is found for the others. */
        if (had_demand && order.class != READ_DEMAND)
            devices_submit();
        had_demand = order.class == READ_DEMAND;
        start_piece(daemon, &order, now);
    }
    devices_submit();
    return now < deadline;
}

uint64_t scheduler_work(Daemon *daemon, uint64_t now) {
    abandon_overdue_pieces(now);
    cache_work(daemon->cache);
    /* At the end the whole memfd goes at once. */
    if (!daemon->stopping)
        arena_release(&daemon->arena);
    daemon_log_pins(daemon);

    bool finished = start_reads(daemon);
    CacheNeeds needs = cache_needs(daemon->cache);
    arena_commit(&daemon->arena, needs.memory);
    if (daemon->arena.committed > daemon->memory.kept)
        monitor_wake(&daemon->memory);
    return !finished || needs.another_turn ? now : MIN(needs.again_at, next_deadline());
}
