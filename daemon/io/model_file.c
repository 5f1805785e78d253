#include "daemon/io/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/io/workers.h"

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
    if (source->known)
        identity_close(source->known);
    workers_close(source->fd);
    free(source);
}

int source_inspect(Source *source) {
    int flags = fcntl(source->fd, F_GETFL);

    if (flags < 0 || (flags & O_PATH) || (flags & O_ACCMODE) != O_RDONLY)
        return fail(EBADF, "a model file is not open for reading only");

    int r = identity_inspect(source->fd, &source->facts);
    source->direct = r == 0 && fcntl(source->fd, F_SETFL, O_DIRECT) == 0;
    return r;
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
