/* Follows a model's files when they change under a running engine. A catalog owns the watch, and any thread
 * may use it.
 *
 * stat() cannot tell `touch` from a rewrite, so the layout and the dense weights are hashed before they are
 * used. The files' sizes and times are looked at before and after each token, and any change is treated
 * alike:
 *
 * 1. The watch waits until the files have been left alone for a moment.
 * 2. The hashes must be what they were, since the engine has parsed, repacked or uploaded those bytes. If
 * they are not, the model is lost for good.
 * 3. The version rises, so each client opens the model in the daemon again, which drops the cached experts.
 *
 * Files that are never left alone are called restless. They are compared as they are, without the wait. */
#pragma once

#include <pthread.h>

#include "client/files/weights_file.h"
#include "client/lib/include/expertd.h"

typedef struct {
    struct WatchedFile *files; /* NULL until it is watching */
    size_t n_files;
    expertd_layout_reader read_layout;
    expertd_extent *chunks; /* The dense ranges, cut up for the threads. */
    size_t n_chunks;

    _Atomic uint64_t version;
    atomic_bool awaits_rest; /* Experts are being rewritten, so the next wait has no limit. */

    pthread_mutex_t lock; /* It guards the rest, and the files. */
    unsigned n_forks;
    uint64_t restless_until;
    char loss[512]; /* Why the model is lost, or empty. */
} FileWatch;

/* `weights` must outlive the watch. */
int file_watch_init(FileWatch *watch, WeightsFile *weights, size_t n_files, const uint64_t *layouts,
                    expertd_layout_reader read_layout, const expertd_extent *dense, size_t n_dense);
/* It accepts a zeroed watch. */
void file_watch_deinit(FileWatch *watch);

/* The results are those of expertd_catalog_settle(). */
int file_watch_settle(FileWatch *watch, uint64_t *ret_version);
/* Whether one file is still as it was at that version. It costs an fstat(). */
bool file_watch_is_at(FileWatch *watch, size_t file, uint64_t version);
