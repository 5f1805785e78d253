#include "client/files/weights_file.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/processors.h"
#include "base/system.h"
#include "base/text.h"

static bool is_in_ram(int fd) {
    struct statfs system;
    uint32_t type = fstatfs(fd, &system) == 0 ? (uint32_t)system.f_type : 0;

    return type == TMPFS_MAGIC || type == RAMFS_MAGIC || type == HUGETLBFS_MAGIC;
}

/* The mapping is private so that the preload library does not take it for a loader's. Nothing writes to it,
 * so it shows the file's own pages. */
static int map_if_in_ram(WeightsFile *file, int fd) {
    if (!file->size || !is_in_ram(fd))
        return 0;

    void *memory = mmap(NULL, file->size, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (memory == MAP_FAILED)
        return fail_errno("cannot map %s", file->name);
    file->memory = memory;
    return 0;
}

int weights_file_open(WeightsFile *file, int fd) {
    char path[PATH_MAX];
    struct stat status;

    *file = (WeightsFile){NO_DESCRIPTOR, strdup(fd_path(fd, path))};
    if (!file->path)
        return fail_no_memory();
    if (descriptors_make_room(1) < 0)
        return -EMFILE;
    file->name = path_last_component(file->path);
    if (fstat(fd, &status) < 0)
        return fail_errno("cannot inspect %s", file->name);
    if (!S_ISREG(status.st_mode))
        return fail(EINVAL, "%s is not a regular file", file->name);
    file->size = (uint64_t)status.st_size;
    file->modified = status.st_mtim;

    int own = fd_reopen_read_only(fd);
    int r = own < 0 ? own : descriptor_take(&file->descriptor, own);
    return r < 0 ? r : map_if_in_ram(file, file->descriptor.fd);
}

void weights_file_close(WeightsFile *file) {
    if (file->memory)
        munmap((void *)file->memory, file->size);
    descriptor_close(&file->descriptor);
    free(file->path);
}

int weights_file_fd(WeightsFile *file) {
    int known = file->descriptor.fd, fd = descriptor_check(&file->descriptor);
    size_t size;

    if (fd >= 0)
        return fd;
    fd = file_open_regular(file->path, &size);
    if (fd < 0 || !descriptor_replace(&file->descriptor, known, fd))
        return fail(EBADF, "this program closed expertd's descriptor of %s, and it cannot be opened again",
                    file->path);
    return file->descriptor.fd;
}

int weights_file_stat(WeightsFile *file, struct stat *ret) {
    int r = descriptor_stat(&file->descriptor, ret);

    if (r == -EBADF) {
        r = weights_file_fd(file);
        if (r < 0)
            return r;
        r = descriptor_stat(&file->descriptor, ret);
    }
    return r < 0 ? fail(-r, "cannot inspect %s: %s", file->name, strerror(-r)) : 0;
}

int weights_file_truncated(const WeightsFile *file, uint64_t offset) {
    return fail(ENODATA, "%s has been truncated: offset %" PRIu64 " is gone", file->name, offset);
}

int weights_file_stale(const WeightsFile *file, uint64_t size) {
    return fail(ESTALE, "%s was %s while it was in use; load it again", file->name,
                size < file->size ? "truncated" : "written to");
}

int weights_file_read(WeightsFile *file, uint64_t offset, uint64_t length, char *to) {
    for (uint64_t done = 0; done < length;) {
        int fd = weights_file_fd(file);

        if (fd < 0)
            return fd;

        unsigned epoch = descriptor_epoch();
        ssize_t n = pread(fd, to + done, length - done, (off_t)(offset + done));
        int error = n < 0 ? errno : 0;
        /* Another thread may have closed the descriptor meanwhile, so the bytes may be of another file. */
        if (descriptor_check(&file->descriptor) != fd || error == EINTR ||
            (error == EBADF && epoch != descriptor_epoch()))
            continue;
        if (n == 0)
            return weights_file_truncated(file, offset + done);
        /* To the caller of expertd_wait(), -EAGAIN does not mean a failure. */
        if (n < 0)
            return fail(error == EAGAIN ? EIO : error, "cannot read %s at offset %" PRIu64 ": %s", file->name,
                        offset + done, strerror(error));
        done += (uint64_t)n;
    }
    return 0;
}

/* With two threads for each processor, one can compute while the other waits for the drive. */
void weights_files_share_reads(const char *name, ChunkFunction read, const void *job, size_t n_chunks) {
    unsigned n_processors = processors_available(), most = MIN(MOST_READING_THREADS, 2 * n_processors);
    unsigned n_threads = (unsigned)MIN(n_chunks, most);
    Pool *pool = NULL;

    /* A limit on tasks may allow fewer. */
    while (n_threads > 1 && pool_new(name, n_threads, &pool) < 0)
        n_threads--;
    if (pool)
        pool_share(pool, read, job, n_chunks);
    for (size_t i = 0; !pool && i < n_chunks; i++)
        read(job, i, 0);
    pool_free(pool);
}
