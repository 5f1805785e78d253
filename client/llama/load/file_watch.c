#include "client/llama/load/file_watch.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/error.h"
#include "base/macros.h"
#include "base/system.h"
#include "client/llama/load/dense_hash.h"

/* The kernel queues an event just after the change that stat() shows. */
#define EVENT_TIMEOUT_MS 100
/* A rewrite is many writes. It is taken to be over after a pause this long, or after this many pauses. */
#define QUIET_MS 100
#define MOST_PAUSES 50
#define MOST_LOOKS 8

typedef struct {
    uint64_t size;
    struct timespec modified, changed;
} FileTimes;

struct WatchedFile {
    KeptFile kept;
    ByteRange lazy_table;
    FileTimes times;
    int inotify_watch; /* It is -1 if inotify does not follow the file. */
    uint32_t events;   /* These have come since `times` was recorded. */
    bool written;      /* It may have been written to since it was loaded. */
    bool has_hash;
    uint64_t hash;
    enum { DENSE_SAME, DENSE_UNCOMPARED, DENSE_DIFFERENT } dense;
};

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static bool same_times(const FileTimes *a, const FileTimes *b) {
    return a->size == b->size && same_time(a->modified, b->modified) && same_time(a->changed, b->changed);
}

static int read_times(FileWatch *watch, size_t index, FileTimes *ret) {
    struct stat status;
    int r = kept_file_stat(&watch->files[index].kept, &status);

    if (r == 0)
        *ret = (FileTimes){(uint64_t)status.st_size, status.st_mtim, status.st_ctim};
    return r;
}

/* Each user has few inotify instances, so the watch must also work without one. */
static void open_inotify(FileWatch *watch) {
    int fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);

    if (fd < 0 || descriptor_take(&watch->inotify, fd) < 0)
        watch->inotify = NO_DESCRIPTOR;
    for (size_t i = 0; i < watch->n_files; i++) {
        char path[32];

        snprintf(path, sizeof(path), "/proc/self/fd/%d", kept_file_fd(&watch->files[i].kept));
        watch->files[i].inotify_watch = inotify_add_watch(watch->inotify.fd, path, IN_ATTRIB | IN_MODIFY);
        watch->files[i].events = 0;
    }
}

static bool collect_events(FileWatch *watch, int timeout_ms) {
    struct pollfd ready = {descriptor_check(&watch->inotify), POLLIN, 0};
    struct inotify_event event; /* The events of a watch on a file carry no name. */

    if (ready.fd < 0 || poll(&ready, 1, timeout_ms) <= 0)
        return false;
    while (read(ready.fd, &event, sizeof(event)) == sizeof(event))
        for (WatchedFile *file = watch->files; file < watch->files + watch->n_files; file++)
            if (event.mask & IN_Q_OVERFLOW)
                file->events |= IN_MODIFY;
            else if (event.wd == file->inotify_watch)
                file->events |= event.mask;
    return true;
}

/* A write through a mapping, or from another machine, moves the mtime and sends no event at all. */
static bool may_have_been_written(FileWatch *watch, WatchedFile *file, const FileTimes *now) {
    bool moved = !same_time(file->times.modified, now->modified);

    if (moved && !file->events)
        collect_events(watch, EVENT_TIMEOUT_MS);
    return file->times.size != now->size || (file->events & IN_MODIFY) ||
           (moved && !(file->events & IN_ATTRIB));
}

static int observe_file(FileWatch *watch, size_t index) {
    WatchedFile *file = &watch->files[index];
    FileTimes now = {0}, before = file->times;
    int r = read_times(watch, index, &now);

    if (r < 0 || same_times(&now, &before))
        return r;
    /* The events must belong to the times that are recorded, or the next change would seem to have none. */
    for (int looks = 0; r == 0 && looks < MOST_LOOKS && !same_times(&now, &before); looks++) {
        before = now;
        collect_events(watch, 0);
        r = read_times(watch, index, &now);
    }
    if (may_have_been_written(watch, file, &now)) {
        file->written = true;
        watch->version.writes++;
    }
    watch->version.changes++;
    file->dense = DENSE_UNCOMPARED;
    file->events = 0;
    file->times = now;
    return r;
}

static int observe(FileWatch *watch) {
    int r = 0;

    for (size_t i = 0; r == 0 && i < watch->n_files; i++)
        r = observe_file(watch, i);
    return r;
}

static void *take_hashes(void *argument) {
    FileWatch *watch = argument;

    for (size_t i = 0; i < watch->n_files; i++) {
        WatchedFile *file = &watch->files[i];
        uint64_t hash;

        if (file->has_hash ||
            dense_hash(watch->catalog, i, &file->kept, file->lazy_table, &watch->stopping, &hash) < 0)
            continue;
        pthread_mutex_lock(&watch->lock);
        file->hash = hash;
        file->has_hash = observe_file(watch, i) == 0 && !file->written;
        pthread_mutex_unlock(&watch->lock);
    }
    return NULL;
}

/* If no thread can start, the model runs without hashes, and any write to it is refused. */
static void start_hasher(FileWatch *watch) {
    watch->has_hasher = thread_start(&watch->hasher, "expertd-hash", take_hashes, watch) == 0;
}

static ByteRange lazy_table_of(const GgufFile *shard) {
    for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors; tensor++)
        if (gguf_tensor_kind(tensor) == TENSOR_LAZY_TABLE)
            return (ByteRange){tensor->offset, tensor->offset + tensor->size};
    return (ByteRange){0};
}

int file_watch_init(FileWatch *watch, const GgufModel *model, const expertd_catalog *catalog) {
    WatchedFile *files = calloc(model->n_shards, sizeof(*files));
    int r = 0;

    if (!files)
        return fail_no_memory();
    *watch =
        (FileWatch){catalog, .lock = PTHREAD_MUTEX_INITIALIZER, .files = files, .inotify = NO_DESCRIPTOR};
    memcpy(watch->name, model->name, sizeof(watch->name));
    for (size_t i = 0; r == 0 && i < model->n_shards; i++, watch->n_files++) {
        files[i].lazy_table = lazy_table_of(&model->shards[i]);
        r = kept_file_open(&files[i].kept, model->shards[i].fd);
    }
    if (r == 0)
        open_inotify(watch);
    for (size_t i = 0; r == 0 && i < watch->n_files; i++)
        r = read_times(watch, i, &files[i].times);
    if (r < 0)
        file_watch_deinit(watch);
    else
        start_hasher(watch);
    return r;
}

void file_watch_deinit(FileWatch *watch) {
    if (!watch->files)
        return;
    watch->stopping = true;
    if (watch->has_hasher)
        pthread_join(watch->hasher, NULL);
    descriptor_close(&watch->inotify);
    for (size_t i = 0; i < watch->n_files; i++)
        kept_file_close(&watch->files[i].kept);
    free(watch->files);
    watch->files = NULL;
}

/* The lock's holder and the hasher are the parent's threads, and the events are the parent's to read. */
void file_watch_forked(FileWatch *watch) {
    if (!watch->files)
        return;
    watch->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    watch->has_hasher = false;
    watch->forked = true;
    descriptor_close(&watch->inotify);
}

/* Makes up for what a fork, or a host that closes descriptors, has taken away. */
static void restore(FileWatch *watch) {
    unsigned epoch = descriptor_epoch();
    bool lost = watch->checked_at != epoch && watch->inotify.fd >= 0 && descriptor_check(&watch->inotify) < 0;

    if (lost || watch->forked)
        open_inotify(watch);
    if (watch->forked)
        start_hasher(watch);
    watch->forked = false;
    watch->checked_at = epoch;
}

/* A token that ran between two writes would see a file that is half old and half new. */
static int await_end_of_writes(FileWatch *watch) {
    int r = 0;

    for (int pauses = 0; r == 0 && pauses < MOST_PAUSES && watch->settled_writes != watch->version.writes;
         pauses++) {
        watch->settled_writes = watch->version.writes;
        /* A long write() sets the times as it starts. SEEK_DATA waits for it, on the inode's lock. */
        for (size_t i = 0; i < watch->n_files; i++)
            lseek(kept_file_fd(&watch->files[i].kept), 0, SEEK_DATA);
        poll(NULL, 0, QUIET_MS);
        r = observe(watch);
    }
    return r;
}

static int compare_dense(FileWatch *watch, size_t index) {
    const KeptFile *loaded = &watch->files[index].kept;
    WatchedFile *file = &watch->files[index];

    if (file->dense == DENSE_UNCOMPARED) {
        bool comparable = file->has_hash && file->times.size == loaded->size;
        uint64_t hash = 0;
        int r = comparable ? dense_hash(watch->catalog, index, &file->kept, file->lazy_table,
                                        &watch->stopping, &hash)
                           : 0;

        if (r < 0)
            return r;
        file->dense = (comparable ? hash == file->hash : !file->written) ? DENSE_SAME : DENSE_DIFFERENT;
    }
    return file->dense == DENSE_SAME ? 0 : kept_file_stale(loaded, file->times.size);
}

int file_watch_admit(FileWatch *watch, FileVersion *ret) {
    pthread_mutex_lock(&watch->lock);

    int r = observe(watch);
    if (r == 0) {
        restore(watch);
        r = await_end_of_writes(watch);
    }
    for (size_t i = 0; r == 0 && i < watch->n_files; i++)
        r = compare_dense(watch, i);
    *ret = watch->version;
    pthread_mutex_unlock(&watch->lock);
    return r;
}

int file_watch_confirm(FileWatch *watch, FileVersion since) {
    pthread_mutex_lock(&watch->lock);

    int r = observe(watch);
    if (r == 0 && watch->version.writes != since.writes)
        r = fail(ESTALE, "%s was written to in the middle of a token, so that token fails", watch->name);
    pthread_mutex_unlock(&watch->lock);
    return r;
}
