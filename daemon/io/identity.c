#include "daemon/io/identity.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "daemon/io/workers.h"
#include "proto/bounds.h"

#ifndef STATX_DIOALIGN
#define STATX_DIOALIGN 0x2000U /* Linux 6.1 */
#endif

/* A file that is forgotten is only read again. Each that is kept takes one of the user's inotify watches. */
#define CLOSED_FILES_KEPT (4 * MAX_FILES)
#define N_BUCKETS (CLOSED_FILES_KEPT / 16)
/* FAT keeps times in steps of two seconds, and no file system is coarser. */
#define COARSEST_TIME_STEP 2

static LIST_HEAD(, KnownFile) buckets[N_BUCKETS];
static TAILQ_HEAD(, KnownFile) closed = TAILQ_HEAD_INITIALIZER(closed);
static size_t n_closed;
static uint64_t last_id, newest_mount;
static int inotify = -1;

static void open_inotify(void) {
    inotify = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
}

/* No event is ever read. The watch only tells inodes apart, and unlike a descriptor it allows an unmount. */
static int watch_inode(int fd) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char path[32];

    pthread_once(&once, open_inotify);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return inotify_add_watch(inotify, path, IN_DELETE_SELF);
}

static uint64_t nanoseconds(struct statx_timestamp time) {
    return (uint64_t)time.tv_sec * SECOND + time.tv_nsec;
}

int identity_inspect(int fd, FileFacts *ret) {
    unsigned wanted = STATX_BASIC_STATS | STATX_BTIME | STATX_DIOALIGN | STATX_MNT_ID_UNIQUE;
    struct statfs system;
    struct statx file;

    if (statx(fd, "", AT_EMPTY_PATH, wanted, &file) < 0 || fstatfs(fd, &system) < 0)
        return errno == EACCES ? fail(EACCES, "the daemon may not use the model's file system; a FUSE mount "
                                              "needs the option allow_other")
                               : fail_errno("cannot inspect a model file");
    if (!S_ISREG(file.stx_mode))
        return fail(EINVAL, "a model file is not a regular file");

    *ret = (FileFacts){
        .device = makedev(file.stx_dev_major, file.stx_dev_minor),
        .inode = file.stx_ino,
        .size = file.stx_size,
        .mtime_ns = nanoseconds(file.stx_mtime),
        .ctime_ns = nanoseconds(file.stx_ctime),
        .birth_ns = file.stx_mask & STATX_BTIME ? nanoseconds(file.stx_btime) : 0,
        .mount = file.stx_mask & STATX_MNT_ID_UNIQUE ? file.stx_mnt_id : 0,
        .watch = watch_inode(fd),
        .in_memory = system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC,
        .promises_direct = file.stx_mask & STATX_DIOALIGN,
        .owner = file.stx_uid,
        .only_owner_writes = !(file.stx_mode & (S_IWGRP | S_IWOTH)) && !(system.f_flags & ST_NOSUID) &&
                             system.f_type != FUSE_SUPER_MAGIC && system.f_type != OVERLAYFS_SUPER_MAGIC,
    };

    bool in_this_time_step =
        !file.stx_ctime.tv_nsec && llabs(time(NULL) - file.stx_ctime.tv_sec) <= COARSEST_TIME_STEP;
    /* On tmpfs a write through a mapping changes no time, and an overlay does not say what lies below it. */
    bool may_be_tmpfs = ret->in_memory || (system.f_type == OVERLAYFS_SUPER_MAGIC && !ret->promises_direct);
    ret->tracks_writes = !in_this_time_step && !may_be_tmpfs;
    return 0;
}

bool identity_is_unchanged(int fd, const FileFacts *facts) {
    struct statx file;

    return statx(fd, "", AT_EMPTY_PATH, STATX_SIZE | STATX_MTIME | STATX_CTIME, &file) == 0 &&
           file.stx_size == facts->size && nanoseconds(file.stx_mtime) == facts->mtime_ns &&
           nanoseconds(file.stx_ctime) == facts->ctime_ns;
}

static void remove_watch(void *watch) {
    inotify_rm_watch(inotify, (int)(intptr_t)watch);
}

/* The watch may hold the last reference to its inode, and dropping that can stall. */
static void drop_watch(int watch) {
    if (watch >= 0)
        workers_defer(remove_watch, (void *)(intptr_t)watch); /* NOLINT(performance-no-int-to-ptr) */
}

/* Some FUSE servers and overlays give one inode number to several files. Their watches differ. */
static bool may_be_same_file(const KnownFile *known, const FileFacts *facts) {
    bool other_watch = known->facts.watch >= 0 && facts->watch >= 0 && known->facts.watch != facts->watch;

    return known->facts.device == facts->device && known->facts.inode == facts->inode &&
           !(known->n_open && other_watch);
}

static KnownFile *find(const FileFacts *facts) {
    KnownFile *known, *found = NULL;

    LIST_FOREACH (known, &buckets[facts->inode % N_BUCKETS], in_bucket)
        if (may_be_same_file(known, facts) && (!found || known->facts.watch == facts->watch))
            found = known;
    return found;
}

/* A mount that existed while the file was last open, with the same device number, is of the same file system.
 */
static bool has_stayed_mounted(const KnownFile *known, const FileFacts *facts) {
    if (known->n_open)
        return true;
    if (known->facts.watch >= 0 && facts->watch >= 0)
        return known->facts.watch == facts->watch;
    return facts->mount && facts->mount <= known->newest_mount;
}

static bool has_same_bytes(const KnownFile *known, const FileFacts *facts) {
    const FileFacts *before = &known->facts;

    return before->tracks_writes && before->size == facts->size && before->mtime_ns == facts->mtime_ns &&
           before->ctime_ns == facts->ctime_ns && has_stayed_mounted(known, facts);
}

KnownFile *identity_open(const FileFacts *facts) {
    KnownFile *known = find(facts);

    if (known) {
        known->version += !has_same_bytes(known, facts);
        if (known->facts.watch != facts->watch)
            drop_watch(known->facts.watch);
        if (!known->n_open) {
            TAILQ_REMOVE(&closed, known, in_closed);
            n_closed--;
        }
    } else if ((known = calloc(1, sizeof(*known)))) {
        known->id = ++last_id;
        LIST_INSERT_HEAD(&buckets[facts->inode % N_BUCKETS], known, in_bucket);
    } else {
        return NULL;
    }
    known->facts = *facts;
    known->n_open++;
    newest_mount = MAX(newest_mount, facts->mount);
    return known;
}

void identity_close(KnownFile *file) {
    if (--file->n_open)
        return;
    file->newest_mount = newest_mount;
    TAILQ_INSERT_TAIL(&closed, file, in_closed);
    if (++n_closed <= CLOSED_FILES_KEPT)
        return;

    KnownFile *oldest = TAILQ_FIRST(&closed);
    TAILQ_REMOVE(&closed, oldest, in_closed);
    LIST_REMOVE(oldest, in_bucket);
    n_closed--;
    drop_watch(oldest->facts.watch);
    free(oldest);
}
