#include "daemon/peer/mirroring.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/base/log.h"
#include "daemon/peer/peer.h"

/* Each side of a comparison has a buffer of this size, which is about that of the largest piece. */
#define LARGEST_RANGE MIB
/* Mirrors on one device take turns at being compared, in runs that are long enough to read in sequence. */
#define BYTES_PER_RUN (256 * MIB)
/* While clients are reading, comparing takes only this part of a device's bandwidth. */
#define SHARE_BESIDE_CLIENTS 10
/* A mirror that owes an answer for this long is dropped. Losing it costs only speed. */
#define MIRROR_TIMEOUT (5 * SECOND)
/* No event tells of a stall, or of a new version that another client's opening gave a file. */
#define CHECK_INTERVAL SECOND

/* This and a ComparisonRun hold a reference to the mirror's handle. */
typedef struct {
    Job job;
    JobResult outcome;
    Mirror *mirror;
} MirrorInspection;

typedef struct ComparisonRun ComparisonRun;

typedef struct {
    DeviceRead read;
    ComparisonRun *run;
} ComparedSide;

struct ComparisonRun {
    LIST_ENTRY(ComparisonRun) in_paused;
    Mirror *mirror;
    Device *device; /* the copy's */
    Charge memory;
    char *buffer;
    ComparedSide original, copy;
    unsigned n_reads;
    uint64_t bytes_left, next_at;
};

static LIST_HEAD(, ComparisonRun) paused;
static uint64_t due_at = NEVER, resume_at = NEVER;

void mirroring_drop(Mirror *mirror) {
    Peer *peer = ((Handle *)mirror->owner)->peer;

    if (mirror->is_dropped)
        return;
    mirror_drop(mirror);
    if (!peer)
        return;
    snprintf(peer->notice, sizeof(peer->notice), MIRROR_NOTICE, mirror->path, error_text());
    log_client(LOG_WARNING, peer->credentials.pid, "%s", peer->notice);
}

/* Whoever can write to a copy may find a way to do so behind its times. That harms nobody if they could as
 * well write to the original. */
static bool is_trusted(const FileFacts *copy, const FileFacts *original, const Peer *peer) {
    return peer_is_admin(peer) || peer->credentials.uid == original->owner ||
           (copy->only_owner_writes && (copy->owner == 0 || copy->owner == original->owner));
}

static int admit(Mirror *mirror, const Peer *peer) {
    const FileFacts *copy = &mirror->copy->facts, *original = &mirror->original->facts;

    if (copy->size != original->size)
        return fail(EINVAL, "it has %" PRIu64 " bytes, and the model has %" PRIu64, copy->size,
                    original->size);
    if (original->in_memory)
        return fail(EINVAL, "the model is in memory");
    if (copy->device == original->device)
        return fail(EINVAL, "it is on the same device as the model");
    if (!copy->tracks_writes)
        return fail(EINVAL, "its file system might not show a change of it");
    if (!is_trusted(copy, original, peer))
        return fail(EPERM, "someone who cannot write to the model may be able to write to it");
    mirror->device = mirror->copy->known ? device_ref(copy->device) : NULL;
    return mirror->device ? 0 : fail_no_memory();
}

static void inspect(Job *job) {
    MirrorInspection *inspection = CONTAINER_OF(job, MirrorInspection, job);

    job_result_keep(&inspection->outcome, model_file_inspect(inspection->mirror->copy));
}

static void inspected(Job *job) {
    MirrorInspection *inspection = CONTAINER_OF(job, MirrorInspection, job);
    Mirror *mirror = inspection->mirror;
    Handle *handle = mirror->owner;
    int r = job_result_take(&inspection->outcome);

    if (r == 0)
        mirror->copy->known = identity_open(&mirror->copy->facts);
    if (r < 0 || (handle->peer && admit(mirror, handle->peer) < 0))
        mirroring_drop(mirror);
    mirror_end_read(mirror, now_ns());
    due_at = 0;
    handle_unref(handle);
    free(inspection);
}

void mirroring_begin(Handle *handle) {
    for (size_t i = 0; i < handle->n_files; i++)
        for (Mirror *mirror = handle->files[i]->mirrors; mirror; mirror = mirror->next) {
            MirrorInspection *inspection = malloc(sizeof(*inspection));

            mirror->owner = handle;
            mirror->original_device = handle->devices[i];
            if (!inspection) {
                (void)fail_no_memory();
                mirroring_drop(mirror);
                continue;
            }
            *inspection = (MirrorInspection){.job = {inspect, inspected}, .mirror = mirror};
            handle_ref(handle);
            mirror_begin_read(mirror, now_ns());
            due_at = 0;
            workers_submit(&inspection->job);
        }
}

static bool needs_comparing(const Mirror *mirror) {
    return ((Handle *)mirror->owner)->peer && mirror_is_current(mirror) && !mirror->comparison->differs &&
           mirror->comparison->equal_bytes < mirror->original->facts.size;
}

static void end_run(ComparisonRun *run) {
    Mirror *mirror = run->mirror;

    TAILQ_REMOVE(mirrors_in_use(), mirror, link);
    TAILQ_INSERT_TAIL(mirrors_in_use(), mirror, link);
    run->device->is_being_compared = false;
    due_at = 0;
    device_unref(run->device);
    charge_force(&run->memory, 0);
    handle_unref(mirror->owner);
    free(run->buffer);
    free(run);
}

static void compare_range(const ComparisonRun *run) {
    const FileRead *original = &run->original.read.file_read, *copy = &run->copy.read.file_read;
    Comparison *comparison = run->mirror->comparison;

    if (original->error || copy->error) {
        file_read_failure(copy->error ? copy : original);
        mirroring_drop(run->mirror);
    } else if (memcmp(original->to, copy->to, copy->needed) == 0) {
        comparison->equal_bytes += copy->needed;
    } else {
        for (size_t i = 0; original->to[i] == copy->to[i]; i++)
            comparison->equal_bytes++;
        comparison->differs = true;
    }
}

static void side_ended(DeviceRead *read) {
    ComparedSide *side = CONTAINER_OF(read, ComparedSide, read);
    ComparisonRun *run = side->run;

    if (side == &run->copy)
        mirror_end_read(run->mirror, now_ns());
    if (--run->n_reads)
        return;
    if (needs_comparing(run->mirror))
        compare_range(run);
    LIST_INSERT_HEAD(&paused, run, in_paused);
    resume_at = MIN(resume_at, run->next_at);
}

static void read_side(ComparedSide *side, Device *device, FileRead range, uint64_t now) {
    uint64_t pause = SHARE_BESIDE_CLIENTS * MIN(meter_predict(&device->meter, range.length), SECOND);

    side->read = (DeviceRead){.file_read = range, .ended = side_ended};
    side->run->n_reads++;
    side->run->next_at = MAX(side->run->next_at, now < device->asked_at + RECENT_READ ? now + pause : now);
    device_start(device, &side->read, now);
}

static void go_on(ComparisonRun *run, uint64_t now) {
    Mirror *mirror = run->mirror;

    if (!run->bytes_left || !needs_comparing(mirror)) {
        end_run(run);
        return;
    }

    uint64_t piece = MIN(mirror->original_device->meter.limits.piece, run->device->meter.limits.piece);
    FileRead range = {mirror->original, run->buffer, mirror->comparison->equal_bytes};
    range.needed = MIN(MIN(2 * piece, LARGEST_RANGE), mirror->original->facts.size - range.offset);
    range.length = align_up(range.needed, READ_UNIT);
    run->bytes_left -= MIN(run->bytes_left, range.length);
    read_side(&run->original, mirror->original_device, range, now);
    range.file = mirror->copy;
    range.to += LARGEST_RANGE;
    mirror_begin_read(mirror, now);
    read_side(&run->copy, run->device, range, now);
}

static void begin_run(Mirror *mirror) {
    ComparisonRun *run = malloc(sizeof(*run));
    char *buffer = aligned_alloc(READ_UNIT, 2 * LARGEST_RANGE);
    Charge memory = {mirror->original->charge.user, RESOURCE_MEMORY};

    if (!run || !buffer || charge_set(&memory, 2 * LARGEST_RANGE) < 0) {
        free(run);
        free(buffer);
        return;
    }
    *run = (ComparisonRun){.mirror = mirror,
                           .device = device_ref(mirror->device->number),
                           .memory = memory,
                           .buffer = buffer,
                           .original.run = run,
                           .copy.run = run,
                           .bytes_left = BYTES_PER_RUN};
    handle_ref(mirror->owner);
    mirror->device->is_being_compared = true;
    LIST_INSERT_HEAD(&paused, run, in_paused);
    resume_at = 0;
}

/* The read that hangs may be another client's. */
static bool has_stalled(const Mirror *mirror, uint64_t now) {
    const Device *device = mirror->device;

    return (mirror->n_reads && now >= mirror->progress_at + MIRROR_TIMEOUT) ||
           (device && device->n_overdue && now >= device->overdue_since + MIRROR_TIMEOUT);
}

static int check_mirror(Mirror *mirror, uint64_t now) {
    if (has_stalled(mirror, now))
        return fail(ETIMEDOUT, "it has not answered for %d s", (int)(MIRROR_TIMEOUT / SECOND));
    if (!mirror->device)
        return 0;
    /* A comparison is replaced only between runs, since a run's reads are of the versions before. */
    if (!mirror_is_current(mirror) && !mirror->device->is_being_compared &&
        !model_file_is_outdated(mirror->original) && !model_file_is_outdated(mirror->copy))
        mirror_renew_comparison(mirror);
    if (mirror_is_current(mirror) && mirror->comparison->differs)
        return fail(EBADMSG, "it differs from the model at byte %" PRIu64, mirror->comparison->equal_bytes);
    if (model_file_is_outdated(mirror->copy))
        return fail(ESTALE, "it has changed");
    if (needs_comparing(mirror) && !mirror->device->is_being_compared)
        begin_run(mirror);
    return 0;
}

static void resume_runs(uint64_t now) {
    resume_at = NEVER;
    for (ComparisonRun *run = LIST_FIRST(&paused), *next; run; run = next) {
        next = LIST_NEXT(run, in_paused);
        if (now < run->next_at) {
            resume_at = MIN(resume_at, run->next_at);
            continue;
        }
        LIST_REMOVE(run, in_paused);
        go_on(run, now);
    }
    devices_submit();
}

uint64_t mirroring_work(uint64_t now) {
    Mirror *mirror;

    if (now >= due_at) {
        due_at = TAILQ_EMPTY(mirrors_in_use()) ? NEVER : now + CHECK_INTERVAL;
        TAILQ_FOREACH (mirror, mirrors_in_use(), link)
            if (mirror->owner && !mirror->is_dropped && check_mirror(mirror, now) < 0)
                mirroring_drop(mirror);
    }
    if (now >= resume_at)
        resume_runs(now);
    return MIN(due_at, resume_at);
}
