/* Decides whether a descriptor names a file that the daemon has seen, and whether that file's cached bytes
 * can still be trusted. The event loop owns the known files.
 *
 * Device and inode numbers name a file only while it is open. After an unmount another file can have the
 * same numbers, size and times. So when a file is opened again, its cached bytes are kept only if
 *
 * 1. its size, mtime and ctime are the same, and were sure to show a write. Even `touch` drops them;
 * 2. it has been open all along, or its file system has stayed mounted. The proof of that is an inotify
 *    watch, or else the unique mount id of Linux 6.8. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* What the kernel says of one descriptor. */
typedef struct {
    uint64_t device, inode, size;
    uint64_t mtime_ns, ctime_ns;
    uint64_t birth_ns;    /* 0 if the file system does not keep it */
    uint64_t mount;       /* an id that is never reused and only grows; 0 before Linux 6.8 */
    int watch;            /* inotify's number for the inode, which ends with the file system; -1 if refused */
    bool tracks_writes;   /* the next write is sure to change the times */
    bool in_memory;       /* it is on tmpfs, so clients compute from their own mappings */
    bool promises_direct; /* the file system states its rules for O_DIRECT, so it does not just ignore it */
    uint32_t owner;
    bool only_owner_writes; /* by its mode, on a file system that no user is likely to have brought */
} FileFacts;

typedef struct KnownFile KnownFile;
struct KnownFile {
    uint64_t id;      /* never reused */
    uint64_t version; /* grows whenever the cached bytes must be dropped */
    FileFacts facts;
    unsigned n_open;
    uint64_t newest_mount; /* of any file, when this one was last closed */
    LIST_ENTRY(KnownFile) in_bucket;
    TAILQ_ENTRY(KnownFile) in_closed;
};

/* This may stall, so it is for workers. It refuses anything but a regular file. */
int identity_inspect(int fd, FileFacts *ret);

/* Whether the file still has this size and these times. This may stall too. */
bool identity_is_unchanged(int fd, const FileFacts *facts);

/* Counts one more open descriptor, which must stay open until identity_close(). NULL when out of memory. */
KnownFile *identity_open(const FileFacts *facts);
void identity_close(KnownFile *file);
