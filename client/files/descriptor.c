#include "client/files/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

/* Above what most programs use, and well below the usual limit of 1024. */
#define HIGH_NUMBER 256
/* So many descriptors are no burden on a host. More go above those that select() can take, if they can. */
#define FEW 64

static atomic_uint epoch, n_taken, n_kept;

int descriptors_make_room(size_t n) {
    rlim_t needed = n_kept + n;
    struct rlimit limit;

    if (needed <= FEW || getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur >= FD_SETSIZE + needed)
        return 0;
    if (limit.rlim_max < FEW + needed)
        return fail(EMFILE, "%llu open files are needed, and the hard limit (ulimit -Hn) is %llu",
                    (unsigned long long)(FEW + needed), (unsigned long long)limit.rlim_max);
    limit.rlim_cur = MIN(FD_SETSIZE + needed, limit.rlim_max);
    return setrlimit(RLIMIT_NOFILE, &limit) < 0 ? fail_errno("cannot raise the limit on open files") : 0;
}

unsigned descriptor_epoch(void) {
    return epoch;
}

/* The mark is the signal that O_ASYNC would raise. Nothing sets that flag, so it has no other effect. */
static int move_and_mark(int fd, int mark) {
    int high = n_kept > FEW ? fcntl(fd, F_DUPFD_CLOEXEC, FD_SETSIZE) : -1;

    if (high < 0)
        high = fcntl(fd, F_DUPFD_CLOEXEC, HIGH_NUMBER);
    if (high >= 0)
        close(fd);
    fd = high >= 0 ? high : fd_above_stdio(fd);
    if (fd >= 0)
        fcntl(fd, F_SETSIG, mark);
    epoch++;
    return fd;
}

int descriptor_take(Descriptor *descriptor, int fd) {
    struct stat status;

    *descriptor = NO_DESCRIPTOR;
    fd = move_and_mark(fd, 1 + (int)(n_taken++ % (NSIG - 1)));
    if (fd < 0)
        return fail_errno("cannot duplicate a descriptor");
    if (fstat(fd, &status) < 0) {
        int r = fail_errno("cannot inspect a descriptor");
        close(fd);
        return r;
    }
    *descriptor = (Descriptor){fd, fcntl(fd, F_GETSIG), status.st_dev, status.st_ino};
    n_kept++;
    return 0;
}

static int stat_same_file(const Descriptor *descriptor, int fd, struct stat *ret) {
    int r = fstat(fd, ret) < 0 ? -errno : 0;

    if (r == 0 && (ret->st_dev != descriptor->device || ret->st_ino != descriptor->inode))
        r = -EBADF;
    if (r == -EBADF)
        epoch++;
    return r;
}

bool descriptor_replace(Descriptor *descriptor, int lost, int fd) {
    struct stat status;

    fd = move_and_mark(fd, descriptor->mark);
    if (fd < 0)
        return false;

    bool same = stat_same_file(descriptor, fd, &status) == 0;
    if (!same || !atomic_compare_exchange_strong(&descriptor->fd, &lost, fd))
        close(fd);
    return same;
}

int descriptor_stat(const Descriptor *descriptor, struct stat *ret) {
    return stat_same_file(descriptor, descriptor->fd, ret);
}

/* The mark comes first, because fstat() on a file of the host's could stall. */
int descriptor_check(const Descriptor *descriptor) {
    int fd = descriptor->fd;
    struct stat status;

    if (fd < 0)
        return -1;
    if (fcntl(fd, F_GETSIG) == descriptor->mark && stat_same_file(descriptor, fd, &status) != -EBADF)
        return fd;
    epoch++;
    return -1;
}

void descriptor_close(Descriptor *descriptor) {
    int fd = descriptor_check(descriptor);

    n_kept -= atomic_exchange(&descriptor->fd, -1) >= 0;
    if (fd >= 0)
        close(fd);
    epoch++;
}
