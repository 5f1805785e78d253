/* Follows a model's files when they change under a running engine.
 *
 * stat() cannot tell `touch` from a rewrite, so every change of a file's size or times is treated alike:
 *
 * 1. The watch waits until the files have been left alone for a moment.
 * 2. The layout and the dense weights must be what they were, since the engine has parsed, repacked or
 * uploaded them. If they are not, the model is lost for good.
 * 3. The version rises, so each client opens the model in the daemon again, which drops the cached experts.
 *
 * Files that are never left alone are **restless**. They are compared as they are, without the wait. */
#pragma once

#include <pthread.h>

#include "base/macros.h"
#include "client/files/weights_file.h"
#include "client/lib/include/expertd.h"

typedef struct {
    struct WatchedFile *files; /* NULL until it is watching */
    size_t n_files;
    expertd_layout_reader read_layout;
    expertd_extent *chunks; /* The dense ranges, in pieces that one read takes. */
    size_t n_chunks;

    _Atomic uint64_t version;
    atomic_bool awaits_rest; /* Experts are being rewritten, so the next wait has no limit. */

    pthread_mutex_t lock; /* It guards the rest, and the files. */
    unsigned n_forks;
    uint64_t restless_until;
    char loss[512]; /* Why the model is lost, or empty. */
} Watch;

/* `kept` must outlive the watch. */
int watch_init(Watch *watch, KeptFile *kept, size_t n_files, const uint64_t *layouts,
               expertd_layout_reader read_layout, const expertd_extent *dense, size_t n_dense);
/* It accepts a zeroed watch. */
void watch_deinit(Watch *watch);

/* The results are those of expertd_catalog_settle(). */
int watch_settle(Watch *watch, uint64_t *ret_version);
/* Whether one file is still as it was at that version. It costs an fstat(). */
bool watch_is_at(Watch *watch, size_t file, uint64_t version);

#define DIGEST_CHUNK MIB

typedef struct {
    KeptFile *file;
    expertd_extent extent;
    uint64_t hash;
} Digest;

/* The hash of an extent whose bytes are in memory. */
uint64_t digest_of(const void *bytes, const expertd_extent *extent);
/* Reads each extent and fills in its hash, on several threads. With `forgets`, the page cache keeps nothing.
 */
int digests_take(Digest *digests, size_t n, bool forgets);
