/* A copy of a model file on another device, as one client opened it. The original's ModelFile owns it.
 *
 * It feeds slices that others share, so it serves only bytes that the daemon has compared with the
 * original, and its times are checked after every read. It only ever adds speed: any problem drops it, and
 * the original serves the read instead.
 *
 * The cache knows only the original's device, whose window grows by those of the mirrors. Each piece then
 * goes to the device that would finish it first. */
#pragma once

#include "daemon/io/device.h"
#include "daemon/io/identity.h"

typedef struct {
    uint64_t original_id, original_version, copy_id, copy_version;
} ComparedFiles;

/* How much of one file has been found equal to another. Clients share this, and it outlives them, so a
 * mirror is compared once. It holds for the two files' present versions only. */
typedef struct Comparison {
    ComparedFiles files;
    uint64_t equal_bytes; /* from the start */
    bool differs;         /* at the byte that follows those */
    unsigned n_refs;
    TAILQ_ENTRY(Comparison) in_unused;
} Comparison;

typedef struct Mirror {
    TAILQ_ENTRY(Mirror) link;
    struct Mirror *next; /* of the same original */
    ModelFile *original;
    char *path;
    char *problem; /* why it was dropped */
    bool is_dropped;

    /* A dropped mirror lets go of these when its last read ends, so that its drive can be unmounted. */
    ModelFile *copy;
    Device *device; /* NULL until the copy has been inspected */
    Comparison *comparison;

    void *owner; /* NULL until its model is open */
    Device *original_device;
    unsigned n_reads;
    uint64_t progress_at, bytes_served;
} Mirror;

typedef TAILQ_HEAD(Mirrors, Mirror) Mirrors;

Mirrors *mirrors_in_use(void);

/* Takes `fd`, even on failure. */
int mirror_add(ModelFile *original, int fd);
/* None may have a read under way. */
void mirrors_free(ModelFile *original);
/* Keeps error_text() as the reason. */
void mirror_drop(Mirror *mirror);

/* These go around everything that waits for the copy. */
void mirror_begin_read(Mirror *mirror, uint64_t now);
void mirror_end_read(Mirror *mirror, uint64_t now);

/* Gives it the comparison of the two files as they are now, or none when out of memory. */
void mirror_renew_comparison(Mirror *mirror);
/* Whether its comparison is of the two files as they are now. */
bool mirror_is_current(const Mirror *mirror);
uint64_t mirror_equal_bytes(const Mirror *mirror);

/* Returns the mirror that would end this read of the original first, or NULL if the original would.
 * The original's device borrows the windows of those that could serve it. */
Mirror *mirror_choose(const FileRead *read, Device *device, uint64_t now);
