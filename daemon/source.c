#include "daemon/source.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "daemon/workers.h"

Source *source_new(int fd) {
    Source *source = malloc(sizeof(*source));

    if (source)
        *source = (Source){.fd = fd, .n_refs = 1};
    else
        workers_close(fd);
    return source;
}

Source *source_ref(Source *source) {
    source->n_refs++;
    return source;
}

void source_unref(Source *source) {
    if (--source->n_refs)
        return;
    workers_close(source->fd);
    free(source);
}

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

int source_inspect(Source *source, FileIdentity *ret) {
    int flags = fcntl(source->fd, F_GETFL);
    struct stat status;

    if (flags < 0 || fstat(source->fd, &status) < 0)
        return fail_errno("cannot inspect a model file");
    if (!S_ISREG(status.st_mode))
        return fail(EINVAL, "a model file is not a regular file");
    if ((flags & O_PATH) || (flags & O_ACCMODE) != O_RDONLY)
        return fail(EBADF, "a model file is not open for reading only");

    source->direct = fcntl(source->fd, F_SETFL, O_DIRECT) == 0;
    *ret = (FileIdentity){
        .device = status.st_dev,
        .inode = status.st_ino,
        .size = (uint64_t)status.st_size,
        .mtime_ns = nanoseconds(status.st_mtim),
        .ctime_ns = nanoseconds(status.st_ctim),
    };
    return 0;
}

size_t source_peek(const Source *source, void *to, size_t length, uint64_t offset) {
    ssize_t n = pread(source->fd, to, length, (off_t)offset);

    if (n < 0 && errno == EINVAL && source->direct) {
        fcntl(source->fd, F_SETFL, 0);
        n = pread(source->fd, to, length, (off_t)offset);
        fcntl(source->fd, F_SETFL, O_DIRECT);
    }
    return (size_t)MAX(n, 0);
}
