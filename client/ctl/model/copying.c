#include "client/ctl/model/copying.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "client/ctl/output/progress.h"

#define PARTIAL_SUFFIX ".expertd-part"
#define CHUNK (4 * MIB)
/* Both files leave the page cache in steps of this, so that copying pushes nothing else out of memory. */
#define BYTES_PER_SYNC (64 * MIB)

typedef struct {
    const char *original, *copy;
    int from, to;
    bool may_write;
    struct stat status; /* the original's */
} Copying;

uint64_t copy_present_bytes(const char *copy) {
    char partial[PATH_MAX + sizeof(PARTIAL_SUFFIX)];
    struct stat status;

    snprintf(partial, sizeof(partial), "%s" PARTIAL_SUFFIX, copy);
    return stat(copy, &status) == 0 || stat(partial, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static int refuse(const Copying *copying) {
    return fail(EEXIST, "%s is not a copy of %s; remove it, or choose another directory", copying->copy,
                copying->original);
}

/* Returns how many bytes it had to write. `buffer` has room for two chunks. */
static ssize_t settle_chunk(const Copying *copying, char *buffer, off_t offset, size_t size) {
    ssize_t n = pread(copying->from, buffer, size, offset);

    if (n != (ssize_t)size)
        return n < 0 ? fail_errno("cannot read %s", copying->original)
                     : fail(ESTALE, "%s changed while it was read", copying->original);
    n = pread(copying->to, buffer + CHUNK, size, offset);
    if (n < 0)
        return fail_errno("cannot read %s", copying->copy);
    if (n == (ssize_t)size && memcmp(buffer, buffer + CHUNK, size) == 0)
        return 0;
    if (!copying->may_write)
        return refuse(copying);
    for (size_t done = 0; done < size; done += (size_t)n)
        if ((n = pwrite(copying->to, buffer + done, size - done, offset + (off_t)done)) < 0)
            return fail_errno("cannot write %s", copying->copy);
    return (ssize_t)size;
}

static int settle(const Copying *copying, CopyProgress *progress) {
    uint64_t size = (uint64_t)copying->status.st_size;
    char *buffer = malloc(2 * CHUNK);
    ssize_t r = buffer ? 0 : fail_no_memory();
    struct stat after;

    for (uint64_t at = 0; r >= 0 && at < size; at += CHUNK) {
        progress_draw(copying->may_write ? "Copying" : "Checking", progress->done, progress->bytes);
        r = settle_chunk(copying, buffer, (off_t)at, MIN(CHUNK, size - at));
        progress->done += MIN(CHUNK, size - at);
        progress->written += (uint64_t)MAX(r, 0);
        if (r < 0 || ((at + CHUNK) % BYTES_PER_SYNC && at + CHUNK < size))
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

/* Nobody may read the copy who cannot read the original. Some file systems keep no owners or modes. */
static void pass_on_rights(const Copying *copying) {
    const struct stat *status = &copying->status;
    bool has_group = fchown(copying->to, geteuid() ? (uid_t)-1 : status->st_uid, status->st_gid) == 0;

    fchmod(copying->to, S_IRUSR | S_IWUSR | (status->st_mode & (S_IROTH | (has_group ? S_IRGRP : 0))));
}

static int write_copy(Copying *copying, CopyProgress *progress) {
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

    int r = settle(copying, progress);
    if (r < 0)
        return r;
    pass_on_rights(copying);
    if (ftruncate(copying->to, copying->status.st_size) < 0 || fsync(copying->to) < 0 ||
        rename(partial, copying->copy) < 0)
        return fail_errno("cannot write %s", copying->copy);
    return 0;
}

int copy_make(const char *original, const char *copy, CopyProgress *progress) {
    size_t size = 0;
    Copying copying = {original, copy, file_open_regular(original, &size)};
    struct stat named;

    if (copying.from < 0)
        return copying.from;
    fstat(copying.from, &copying.status);

    int r;
    if (lstat(copy, &named) < 0)
        r = write_copy(&copying, progress);
    else if ((r = copying.to = file_open_regular(copy, &size)) >= 0)
        r = size == (size_t)copying.status.st_size ? settle(&copying, progress) : refuse(&copying);
    if (copying.to >= 0)
        close(copying.to);
    close(copying.from);
    return r;
}
