#include "daemon/io/mirror.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "proto/bounds.h"

/* The comparisons of one mirror outlast its clients, however many files the model has. */
#define UNUSED_KEPT MAX_FILES

/* A device that loses every choice is still tried now and then, in case it has become faster. That takes this
 * share of the time, within these limits. */
#define PROBE_INTERVAL SECOND
#define LONGEST_PROBE_INTERVAL (10 * SECOND)
#define PROBE_SHARE 100

static Mirrors mirrors = TAILQ_HEAD_INITIALIZER(mirrors);
static void *comparisons; /* a tsearch() tree */
static TAILQ_HEAD(, Comparison) unused = TAILQ_HEAD_INITIALIZER(unused);
static size_t n_unused;

static Comparison blank(const Mirror *mirror) {
    const KnownFile *original = mirror->original->known, *copy = mirror->copy->known;

    return (Comparison){.files = {original->id, original->version, copy->id, copy->version}};
}

static int compare_keys(const void *a, const void *b) {
    return memcmp(&((const Comparison *)a)->files, &((const Comparison *)b)->files, sizeof(ComparedFiles));
}

static Comparison *comparison_ref(const Mirror *mirror) {
    Comparison *fresh = malloc(sizeof(*fresh));

    if (!fresh)
        return NULL;
    *fresh = blank(mirror);

    Comparison **node = tsearch(fresh, &comparisons, compare_keys), *found = node ? *node : NULL;
    if (found && !found->n_refs++ && found != fresh) {
        TAILQ_REMOVE(&unused, found, in_unused);
        n_unused--;
    }
    if (found != fresh)
        free(fresh);
    return found;
}

static void comparison_unref(Comparison *comparison) {
    if (!comparison || --comparison->n_refs)
        return;
    TAILQ_INSERT_TAIL(&unused, comparison, in_unused);
    if (++n_unused <= UNUSED_KEPT)
        return;

    Comparison *oldest = TAILQ_FIRST(&unused);
    TAILQ_REMOVE(&unused, oldest, in_unused);
    n_unused--;
    tdelete(oldest, &comparisons, compare_keys);
    free(oldest);
}

Mirrors *mirrors_in_use(void) {
    return &mirrors;
}

int mirror_add(ModelFile *original, int fd) {
    Mirror **last = &original->mirrors;
    char path[PATH_MAX], plain[PATH_MAX];
    ModelFile *copy = NULL;
    size_t n = 0;

    text_copy_plain(plain, sizeof(plain), fd_path(fd, path));

    int r = model_file_new(fd, original->charge.user, &copy);
    if (r < 0)
        return r;
    for (; *last; last = &(*last)->next)
        n++;

    char *kept_path = strdup(plain);
    *last = kept_path && n < MAX_MIRRORS ? malloc(sizeof(Mirror)) : NULL;
    if (!*last) {
        free(kept_path);
        model_file_free(copy);
        return n < MAX_MIRRORS ? fail_no_memory()
                               : fail(E2BIG, "a file may have at most %d mirrors", MAX_MIRRORS);
    }
    copy->is_copy = true;
    **last = (Mirror){.original = original, .path = kept_path, .copy = copy};
    TAILQ_INSERT_TAIL(&mirrors, *last, link);
    return 0;
}

static void let_go(Mirror *mirror) {
    if (mirror->n_reads || !mirror->copy)
        return;
    comparison_unref(mirror->comparison);
    device_unref(mirror->device);
    model_file_free(mirror->copy);
    mirror->comparison = NULL;
    mirror->device = NULL;
    mirror->copy = NULL;
}

void mirrors_free(ModelFile *original) {
    for (Mirror *mirror; (mirror = original->mirrors);) {
        original->mirrors = mirror->next;
        let_go(mirror);
        TAILQ_REMOVE(&mirrors, mirror, link);
        free(mirror->problem);
        free(mirror->path);
        free(mirror);
    }
}

void mirror_drop(Mirror *mirror) {
    mirror->is_dropped = true;
    mirror->problem = strdup(error_text());
    let_go(mirror);
}

void mirror_begin_read(Mirror *mirror, uint64_t now) {
    if (!mirror->n_reads++)
        mirror->progress_at = now;
}

void mirror_end_read(Mirror *mirror, uint64_t now) {
    mirror->n_reads--;
    mirror->progress_at = now;
    if (mirror->is_dropped)
        let_go(mirror);
}

void mirror_renew_comparison(Mirror *mirror) {
    comparison_unref(mirror->comparison);
    mirror->comparison = comparison_ref(mirror);
}

bool mirror_is_current(const Mirror *mirror) {
    if (mirror->is_dropped || !mirror->device || !mirror->comparison)
        return false;

    Comparison now = blank(mirror);
    return compare_keys(mirror->comparison, &now) == 0;
}

uint64_t mirror_equal_bytes(const Mirror *mirror) {
    return mirror_is_current(mirror) && !mirror->comparison->differs ? mirror->comparison->equal_bytes : 0;
}

static uint64_t time_to_finish(const Device *device, uint64_t length, uint64_t now) {
    const Meter *meter = &device->meter;

    if (!meter->in_flight && now >= device->probe_at)
        return 0;
    return meter_predict(meter, meter->in_flight + length);
}

Mirror *mirror_choose(const FileRead *read, Device *device, uint64_t now) {
    uint64_t least = time_to_finish(device, read->length, now), windows = 0;
    Mirror *best = NULL;

    for (Mirror *mirror = read->file->mirrors; mirror; mirror = mirror->next) {
        if (read->offset + read->needed > mirror_equal_bytes(mirror) || mirror->device->n_overdue)
            continue;

        uint64_t time = time_to_finish(mirror->device, read->length, now);
        windows += mirror->device->meter.own_window;
        best = time < least ? mirror : best;
        least = MIN(least, time);
    }
    meter_borrow(&device->meter, windows);

    Device *chosen = best ? best->device : device;
    /* One slow moment would otherwise outweigh hundreds of probes. */
    if (windows && now >= chosen->probe_at)
        meter_doubt(&chosen->meter);
    chosen->probe_at =
        now + MIN(MAX(PROBE_INTERVAL, PROBE_SHARE * (uint64_t)chosen->meter.latency), LONGEST_PROBE_INTERVAL);
    return best;
}
