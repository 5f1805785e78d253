#include "daemon/io/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/io/workers.h"

ModelFile *model_file_new(int fd) {
    ModelFile *source = malloc(sizeof(*source));

    if (source)
        *source = (ModelFile){.fd = fd, .n_refs = 1};
    else
        workers_close(fd);
    return source;
}

ModelFile *model_file_ref(ModelFile *source) {
    source->n_refs++;
    return source;
}

void model_file_unref(ModelFile *source) {
    if (--source->n_refs)
        return;
    if (source->known)
        identity_close(source->known);
    workers_close(source->fd);
    free(source);
}

int model_file_inspect(ModelFile *source) {
    int flags = fcntl(source->fd, F_GETFL);

    if (flags < 0 || (flags & O_PATH) || (flags & O_ACCMODE) != O_RDONLY)
        return fail(EBADF, "a model file is not open for reading only");

    int r = identity_inspect(source->fd, &source->facts);
    source->direct = r == 0 && fcntl(source->fd, F_SETFL, O_DIRECT) == 0;
    return r;
}

size_t model_file_peek(const ModelFile *source, void *to, size_t length, uint64_t offset) {
    ssize_t n = pread(source->fd, to, length, (off_t)offset);

    if (n < 0 && errno == EINVAL && source->direct) {
        fcntl(source->fd, F_SETFL, 0);
        n = pread(source->fd, to, length, (off_t)offset);
        fcntl(source->fd, F_SETFL, O_DIRECT);
    }
    return (size_t)MAX(n, 0);
}
