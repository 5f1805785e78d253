#include "client/lib/file_watch.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "client/lib/extent_hash.h"

/* A rewrite is many writes. It is taken to be over after a pause that is longer than a writer waits for a
 * core or a drive, and that a user hardly notices. */
#define QUIET_MS 100
/* A program that touches a file again and again holds the engine up for so long, and then no more. */
#define LONGEST_WAIT (5 * SECOND)
/* Two equal readings are enough, so only a file whose bytes keep changing uses these up. */
#define MOST_FIRST_READINGS 8

typedef struct {
    uint64_t size;
    struct timespec modified, changed;
} FileTimes;

typedef struct WatchedFile {
    WeightsFile *weights;
    FileTimes times;
    uint64_t layout, dense; /* hashes */
    bool is_in_doubt;       /* It has not been compared since `times` was recorded. */
} WatchedFile;

static atomic_uint n_forks;

static void count_fork(void) {
    n_forks++;
}

static void count_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

/* In a forked child, the lock's holder may be a thread of the parent. */
static void lock(FileWatch *watch) {
    if (watch->n_forks != n_forks) {
        watch->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        watch->n_forks = n_forks;
    }
    pthread_mutex_lock(&watch->lock);
}

/* Returns 1 if they differ from those that were recorded. */
static int read_times(const WatchedFile *file, FileTimes *ret) {
    struct stat status;
    int r = weights_file_stat(file->weights, &status);

    if (r < 0)
        return r;
    *ret = (FileTimes){(uint64_t)status.st_size, status.st_mtim, status.st_ctim};
    return memcmp(ret, &file->times, sizeof(*ret)) != 0;
}

/* Returns 1 if any file has changed since the last look. */
static int observe(FileWatch *watch) {
    bool has_changed = false;

    for (WatchedFile *file = watch->files; file < watch->files + watch->n_files; file++) {
        FileTimes now = {0};
        int r = read_times(file, &now);

        if (r < 0)
            return r;
        file->times = now;
        file->is_in_doubt |= r;
        has_changed |= r;
    }
    watch->version += has_changed;
    return has_changed;
}

/* Hashes the dense weights of the files that are in doubt, and of no others. */
static int hash_dense(const FileWatch *watch, uint64_t *ret_hashes) {
    ExtentHash *items = calloc(watch->n_chunks + 1, sizeof(*items));
    size_t n = 0;

    if (!items)
        return fail_no_memory();
    for (const expertd_extent *chunk = watch->chunks; chunk < watch->chunks + watch->n_chunks; chunk++)
        if (watch->files[chunk->file].is_in_doubt)
            items[n++] = (ExtentHash){watch->files[chunk->file].weights, *chunk};

    int r = extent_hashes_read(items, n, false);
    for (size_t i = 0; i < n; i++)
        ret_hashes[items[i].extent.file] += items[i].hash;
    free(items);
    return r;
}

static bool is_lack_of_means(int result) {
    return result == -EBADF || result == -ENOMEM || result == -EMFILE || result == -ENFILE;
}

static int compare_layout(const FileWatch *watch, const WatchedFile *file) {
    uint64_t layout = 0;
    int fd = weights_file_fd(file->weights),
        r = fd < 0 ? fd : watch->read_layout(fd, file->weights->path, &layout);

    if (is_lack_of_means(r))
        return fail(-r, "cannot read %s again: %s", file->weights->path, strerror(-r));
    return r < 0 || layout != file->layout ? weights_file_stale(file->weights, file->times.size) : 0;
}

/* Returns -ESTALE if a file differs from what was recorded of it. With `records`, its dense weights are then
 * recorded afresh. */
static int compare(FileWatch *watch, bool records) {
    uint64_t *hashes = calloc(watch->n_files, sizeof(*hashes));
    int r = hashes ? 0 : fail_no_memory();

    for (size_t i = 0; r == 0 && i < watch->n_files; i++)
        r = watch->files[i].is_in_doubt ? compare_layout(watch, &watch->files[i]) : 0;
    if (r == 0 && (r = hash_dense(watch, hashes)) == -ENODATA)
        r = -ESTALE;

    bool has_read = r == 0;
    for (WatchedFile *file = watch->files; has_read && file < watch->files + watch->n_files; file++) {
        if (!file->is_in_doubt || file->dense == hashes[file - watch->files])
            file->is_in_doubt = false;
        else
            r = weights_file_stale(file->weights, file->times.size);
        file->dense = file->is_in_doubt && records ? hashes[file - watch->files] : file->dense;
    }
    free(hashes);
    return r == -ESTALE && has_read && records ? 1 : r;
}

/* A reading stands if no file changed during it, or if the next one gives the same. */
static int record(FileWatch *watch) {
    int r = observe(watch);

    for (int n = 0; r > 0 && n < MOST_FIRST_READINGS; n++) {
        r = compare(watch, true);
        if (r > 0)
            r = observe(watch);
    }
    for (size_t i = 0; i < watch->n_files; i++)
        watch->files[i].is_in_doubt = false;
    return r > 0 ? fail(ESTALE, "%s is being written to", watch->files->weights->name) : r;
}

int file_watch_init(FileWatch *watch, WeightsFile *weights, size_t n_files, const uint64_t *layouts,
                    expertd_layout_reader read_layout, const expertd_extent *dense, size_t n_dense) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t n_chunks = 0;

    pthread_once(&once, count_forks);
    for (size_t i = 0; i < n_dense; i++)
        n_chunks += dense[i].length / HASH_CHUNK + 1;
    *watch = (FileWatch){calloc(n_files, sizeof(WatchedFile)),
                         n_files,
                         read_layout,
                         calloc(n_chunks + 1, sizeof(expertd_extent)),
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .n_forks = n_forks};

    int r = watch->files && watch->chunks ? 0 : fail_no_memory();
    for (size_t i = 0; r == 0 && i < n_files; i++)
        watch->files[i] = (WatchedFile){&weights[i], .layout = layouts[i]};
    for (const expertd_extent *range = dense; r == 0 && range < dense + n_dense; range++)
        for (uint64_t at = 0; at < range->length; at += HASH_CHUNK)
            watch->chunks[watch->n_chunks++] =
                (expertd_extent){range->offset + at, MIN(HASH_CHUNK, range->length - at), range->file};
    if (r == 0)
        r = record(watch);
    if (r < 0)
        file_watch_deinit(watch);
    return r;
}

void file_watch_deinit(FileWatch *watch) {
    free(watch->files);
    free(watch->chunks);
    *watch = (FileWatch){0};
}

/* Returns 1 if the files were still changing at the deadline. */
static int await_rest(FileWatch *watch, uint64_t deadline) {
    int r = 1;

    while (r > 0 && now_ns() < deadline) {
        /* A long write() sets the times as it starts. SEEK_DATA waits for it, on the inode's lock. */
        for (WatchedFile *file = watch->files; file < watch->files + watch->n_files; file++)
            if (file->is_in_doubt)
                lseek(weights_file_fd(file->weights), 0, SEEK_DATA);
        poll(NULL, 0, QUIET_MS);
        r = observe(watch);
    }
    return r;
}

static int follow_change(FileWatch *watch) {
    uint64_t now = now_ns(), deadline = now < watch->restless_until ? now : now + LONGEST_WAIT;

    if (atomic_exchange(&watch->awaits_rest, false))
        deadline = UINT64_MAX;
    for (;; deadline = UINT64_MAX) {
        int restless = await_rest(watch, deadline), r = restless < 0 ? restless : compare(watch, false);

        watch->restless_until = restless > 0 ? now_ns() + LONGEST_WAIT : 0;
        if (r != -ESTALE)
            return r < 0 ? r : restless;

        /* Only files at rest can be found lost, since a copy that is under way may yet make them whole. */
        char cause[sizeof(watch->loss)];
        snprintf(cause, sizeof(cause), "%s", error_text());
        if (!restless && observe(watch) == 0) {
            memcpy(watch->loss, cause, sizeof(cause));
            return -ESTALE;
        }
    }
}

int file_watch_settle(FileWatch *watch, uint64_t *ret_version) {
    lock(watch);

    int r = *watch->loss ? -ESTALE : observe(watch);
    for (size_t i = 0; r == 0 && i < watch->n_files; i++)
        r = watch->files[i].is_in_doubt || watch->awaits_rest;
    if (r > 0)
        r = follow_change(watch);
    if (*watch->loss)
        error_describe("%s", watch->loss);
    *ret_version = watch->version;
    pthread_mutex_unlock(&watch->lock);
    return r;
}

bool file_watch_is_at(FileWatch *watch, size_t file, uint64_t version) {
    FileTimes now;

    lock(watch);

    bool is_same = watch->version == version && read_times(&watch->files[file], &now) == 0;
    pthread_mutex_unlock(&watch->lock);
    return is_same;
}
