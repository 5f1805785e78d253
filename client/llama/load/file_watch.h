/* Follows a paged model's files when they change under llama.cpp.
 *
 * stat() cannot tell `touch` or `chmod` from a rewrite, so every change of a file's times is treated alike:
 *
 * 1. The bytes outside the experts and lazy tables must be what they were, since llama.cpp has parsed,
 * repacked or uploaded them. They are compared with a hash that a thread takes at load.
 * 2. The model is opened in the daemon again, which drops its cached experts.
 *
 * Two things cannot be settled by a hash: whether a change in the middle of a token has mixed old experts
 * with new ones, and whether a change spoilt the first hash while it was being taken. For these, a change
 * counts as a write unless inotify, or failing that the mtime, shows that only attributes changed. */
#pragma once

#include <pthread.h>

#include "client/files/descriptor.h"
#include "client/formats/gguf_model.h"

typedef struct {
    unsigned changes; /* How often a file's times or size have changed. */
    unsigned writes;  /* How many of those changes may have been writes. */
} FileVersion;

typedef struct WatchedFile WatchedFile;

typedef struct {
    const expertd_catalog *catalog;
    char name[MODEL_NAME_BYTES];
    size_t n_files;
    pthread_mutex_t lock; /* It guards everything below, and the files. */
    WatchedFile *files;
    FileVersion version;
    unsigned settled_writes; /* No write was under way when `version.writes` had this value. */

    Descriptor inotify;
    unsigned checked_at; /* The descriptor_epoch() at which `inotify` was last checked. */

    pthread_t hasher;
    bool has_hasher, forked;
    atomic_bool stopping;
} FileWatch;

/* The model's catalog must outlive the watch, and each of its parts must be contiguous. */
int file_watch_init(FileWatch *watch, const GgufModel *model, const expertd_catalog *catalog);
/* It accepts a zeroed watch. */
void file_watch_deinit(FileWatch *watch);
/* The child of a fork must call this before it starts any thread. */
void file_watch_forked(FileWatch *watch);

/* Call this before a token. It returns -ESTALE if the model must be loaded again, and -EBADF if its files are
 * out of reach. This and the next cost one fstat() for each file while nothing changes. */
int file_watch_admit(FileWatch *watch, FileVersion *ret);
/* Call this after a token. It returns -ESTALE if a file may have been written to since `since`. */
int file_watch_confirm(FileWatch *watch, FileVersion since);
