#include "client/ctl/model/mirror_copy.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/readers.h"
#include "client/ctl/output/console.h"

#define PARTIAL_SUFFIX ".expertd-part"
/* Any size serves that makes large reads and divides the next. */
#define BLOCK_BYTES (4 * MIB)
/* Both files leave the page cache in steps of this, so that copying pushes nothing else out of memory. */
#define BYTES_PER_SYNC (64 * MIB)

typedef struct {
    const char *original, *copy;
    int from, to;
    bool may_write;
    struct stat status; /* the original's */
    Readers readers;    /* likewise */
} MirrorCopy;

uint64_t copy_present_bytes(const char *copy) {
    char partial[PATH_MAX + sizeof(PARTIAL_SUFFIX)];
    struct stat status;

    snprintf(partial, sizeof(partial), "%s" PARTIAL_SUFFIX, copy);
    return stat(copy, &status) == 0 || stat(partial, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static int refuse(const MirrorCopy *copying) {
    return fail(EEXIST, "%s is not a copy of %s; remove it, or choose another directory", copying->copy,
                copying->original);
}

/* Returns how many bytes it had to write. `buffer` has room for two blocks. */
static ssize_t update_block(const MirrorCopy *copying, char *buffer, off_t offset, size_t size) {
    ssize_t n = pread(copying->from, buffer, size, offset);

    if (n != (ssize_t)size)
        return n < 0 ? fail_errno("cannot read %s", copying->original)
                     : fail(ESTALE, "%s changed while it was read", copying->original);
    n = pread(copying->to, buffer + BLOCK_BYTES, size, offset);
    if (n < 0)
        return fail_errno("cannot read %s", copying->copy);
    if (n == (ssize_t)size && memcmp(buffer, buffer + BLOCK_BYTES, size) == 0)
        return 0;
    if (!copying->may_write)
        return refuse(copying);
    for (size_t done = 0; done < size; done += (size_t)n)
        if ((n = pwrite(copying->to, buffer + done, size - done, offset + (off_t)done)) < 0)
            return fail_errno("cannot write %s", copying->copy);
    return (ssize_t)size;
}

static int update_copy(const MirrorCopy *copying, CopyProgress *progress) {
    uint64_t size = (uint64_t)copying->status.st_size;
    char *buffer = malloc(2 * BLOCK_BYTES);
    ssize_t r = buffer ? 0 : fail_no_memory();
    struct stat after;

    for (uint64_t at = 0; r >= 0 && at < size; at += BLOCK_BYTES) {
        progress_draw(copying->may_write ? "Copying" : "Checking", progress->done, progress->bytes);
        r = update_block(copying, buffer, (off_t)at, MIN(BLOCK_BYTES, size - at));
        progress->done += MIN(BLOCK_BYTES, size - at);
        progress->written += (uint64_t)MAX(r, 0);
        if (r < 0 || ((at + BLOCK_BYTES) % BYTES_PER_SYNC && at + BLOCK_BYTES < size))
            continue;
        if (copying->may_write && fdatasync(copying->to) < 0)
            r = fail_errno("cannot write %s", copying->copy);
        posix_fadvise(copying->from, (off_t)align_down(at, BYTES_PER_SYNC), BYTES_PER_SYNC,
                      POSIX_FADV_DONTNEED);
        posix_fadvise(copying->to, (off_t)align_down(at, BYTES_PER_SYNC), BYTES_PER_SYNC,
                      POSIX_FADV_DONTNEED);
    }
    free(buffer);
    if (r >= 0 && (fstat(copying->from, &after) < 0 ||
                   memcmp(&after.st_mtim, &copying->status.st_mtim, sizeof(after.st_mtim)) != 0))
        return fail(ESTALE, "%s changed while it was read", copying->original);
    return (int)MIN(r, 0);
}

static Readers readers_at(const char *path, const struct stat *status) {
    Readers readers = ALL_READERS;
    char real[PATH_MAX];

    readers_narrow(&readers, realpath(path, real) ? real : "", status->st_dev, status->st_ino);
    return readers;
}

/* Lets nobody read the copy who cannot read the original. Failures show in check_rights(). */
static void pass_on_rights(const MirrorCopy *copying) {
    Readers readers = copying->readers;
    uid_t owner = readers.everyone ? copying->status.st_uid : readers.user == NO_USER ? 0 : readers.user;
    bool has_group =
        fchown(copying->to, geteuid() ? NO_USER : owner, readers.group) == 0 && readers.group != NO_GROUP;

    /* The folder may have given it an ACL. */
    fremovexattr(copying->to, "system.posix_acl_access");
    fchmod(copying->to, readers.everyone ? 0644 : has_group ? 0640 : 0600);
}

/* Some file systems keep no owners or modes, and a copy that is adopted may be someone else's. */
static int check_rights(const MirrorCopy *copying) {
    struct stat status;

    if (fstat(copying->to, &status) < 0)
        return fail_errno("cannot inspect %s", copying->copy);

    bool is_too_open =
        (status.st_mode & S_IROTH) || ((status.st_mode & S_IRGRP) && status.st_gid != copying->readers.group);
    if (copying->readers.everyone || !is_too_open)
        return 0;

    /* A folder above it may make up for that. */
    char folder[PATH_MAX];
    snprintf(folder, sizeof(folder), "%s", copying->copy);
    if (stat(dirname(folder), &status) == 0 && !(status.st_mode & (S_IXGRP | S_IXOTH)))
        return 0;
    return fail(EPERM, "others could read %s, but not the model; choose a folder that only you can enter",
                copying->copy);
}

/* An adopted copy loses the rights that it should not have, and gains none. */
static int adopt(MirrorCopy *copying, CopyProgress *progress) {
    int r = update_copy(copying, progress);

    if (r == 0 && check_rights(copying) < 0)
        pass_on_rights(copying);
    return r < 0 ? r : check_rights(copying);
}

static int write_copy(MirrorCopy *copying, CopyProgress *progress) {
    char partial[PATH_MAX + sizeof(PARTIAL_SUFFIX)];
    struct stat status;

    snprintf(partial, sizeof(partial), "%s" PARTIAL_SUFFIX, copying->copy);
    copying->may_write = true;
    copying->to = open(partial, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (copying->to < 0)
        return fail_errno("cannot create %s", partial);
    if (flock(copying->to, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return fail(EBUSY, "another process is writing %s", partial);
    if (fstat(copying->to, &status) < 0 || !S_ISREG(status.st_mode) || status.st_nlink != 1)
        return fail(EEXIST, "%s is in the way", partial);

    pass_on_rights(copying);

    int r = check_rights(copying);
    if (r < 0)
        unlink(partial);
    if (r < 0 || (r = update_copy(copying, progress)) < 0)
        return r;
    if (ftruncate(copying->to, copying->status.st_size) < 0 || fsync(copying->to) < 0 ||
        rename(partial, copying->copy) < 0)
        return fail_errno("cannot write %s", copying->copy);
    return 0;
}

int copy_make(const char *original, const char *copy, CopyProgress *progress) {
    size_t size = 0;
    MirrorCopy copying = {original, copy, file_open_regular(original, &size)};
    struct stat named;

    if (copying.from < 0)
        return copying.from;
    fstat(copying.from, &copying.status);
    copying.readers = readers_at(original, &copying.status);

    int r;
    if (lstat(copy, &named) < 0)
        r = write_copy(&copying, progress);
    else if ((r = copying.to = file_open_regular(copy, &size)) >= 0)
        r = size == (size_t)copying.status.st_size ? adopt(&copying, progress) : refuse(&copying);
    if (copying.to >= 0)
        close(copying.to);
    close(copying.from);
    return r;
}
