#include "daemon/io/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "cache/cache.h"
#include "daemon/base/log.h"
#include "daemon/io/workers.h"

/* A compressed extent of btrfs is read whole, and is this large at most. */
#define COMPRESSED_UNIT (128 * KIB)
#define MOST_RETRIES 10

int model_file_new(int fd, User *payer, ModelFile **ret) {
    Charge charge = {payer, RESOURCE_DESCRIPTORS};
    ModelFile *file = malloc(sizeof(*file));
    int r = file ? charge_set(&charge, 1) : fail_no_memory();

    if (r < 0) {
        workers_close(fd, payer);
        free(file);
        return r;
    }
    *file = (ModelFile){.fd = fd, .charge = charge};
    *ret = file;
    return 0;
}

void model_file_free(ModelFile *file) {
    if (file->known)
        identity_close(file->known);
    charge_force(&file->charge, 0);
    workers_close(file->fd, file->charge.user);
    free(file->path);
    free(file);
}

int model_file_inspect(ModelFile *file) {
    int flags = fcntl(file->fd, F_GETFL);
    char path[PATH_MAX];

    if (flags < 0 || (flags & O_PATH) || (flags & O_ACCMODE) != O_RDONLY)
        return fail(EBADF, "a model file is not open for reading only");

    int r = identity_inspect(file->fd, &file->facts);
    if (r < 0)
        return r;
    file->path = strdup(fd_path(file->fd, path));
    file->direct = fcntl(file->fd, F_SETFL, O_DIRECT) == 0;
    return file->path ? 0 : fail_no_memory();
}

bool model_file_is_outdated(const ModelFile *file) {
    return file->facts.size != file->known->facts.size || file->facts.mtime_ns != file->known->facts.mtime_ns;
}

/* Some file systems accept O_DIRECT and go through the page cache all the same. */
static void drop_cached_pages(const FileRead *read) {
    uint64_t unit = read->buffered ? READ_UNIT : COMPRESSED_UNIT, start = align_down(read->offset, unit);

    if (read->buffered || !read->file->facts.promises_direct)
        posix_fadvise(read->file->fd, (off_t)start,
                      (off_t)(align_up(read->offset + read->length, unit) - start), POSIX_FADV_DONTNEED);
}

bool file_read_advance(FileRead *read, int64_t result) {
    if (result == -EINTR || result == -EAGAIN)
        return false;
    if (result == -EINVAL && !read->buffered) {
        if (atomic_exchange(&read->file->direct, false))
            log_line(LOG_WARNING, "the file system of %s refused an O_DIRECT read; using buffered reads",
                     read->file->path);
        return false;
    }
    if (result < 0) {
        read->error = (int)-result;
    } else if (read->done + (uint64_t)result < read->needed) {
        uint64_t gained = read->buffered ? (uint64_t)result : align_down((uint64_t)result, READ_UNIT);

        read->done += gained;
        if (gained)
            return false;
        read->error = ENODATA;
    } else if (read->file->is_copy && !identity_is_unchanged(read->file->fd, &read->file->facts)) {
        read->error = ESTALE;
    }
    drop_cached_pages(read);
    return true;
}

void file_read_finish(FileRead *read) {
    int fd = read->file->fd;
    unsigned n_retries = 0;

    for (bool ended = false; !ended;) {
        read->buffered = !read->file->direct;
        if (read->buffered) {
            fcntl(fd, F_SETFL, 0);
            posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
        }

        int64_t result =
            pread(fd, read->to + read->done, read->length - read->done, (off_t)(read->offset + read->done));
        result = result < 0 ? -errno : result;
        /* A blocking read should not answer this, so it gets about a second to stop. */
        if (result == -EAGAIN || result == -EINTR) {
            result = n_retries == MOST_RETRIES ? -EIO : result;
            usleep(500U << n_retries++);
        }
        ended = file_read_advance(read, result);
    }
}

int file_read_failure(const FileRead *read) {
    if (read->file->is_copy && read->error == ESTALE)
        return fail(ESTALE, "it has changed");
    return fail(read->error, "cannot read %s at offset %" PRIu64 ": %s", read->file->path,
                read->offset + read->done,
                read->error == ENODATA ? "it has been truncated" : strerror(read->error));
}
