/* Preloaded into the daemon, to make system calls misbehave. $FAULTS lists any of:
 *
 *     no-uring      io_uring_setup() is denied by seccomp
 *     no-direct     O_DIRECT cannot be set
 *     einval        O_DIRECT can be set, but reads with it fail
 *     short         reads of slices stop halfway
 *     eio           every fifth read of a slice fails
 *     full          writes to temporary files find no space */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/macros.h"

#define UNIT 4096

static bool has(const char *fault) {
    const char *faults = getenv("FAULTS");

    return faults && strstr(faults, fault);
}

__attribute__((constructor)) static void deny_uring(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    if (has("no-uring") &&
        (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){N_ELEMENTS(rules), rules}) < 0))
        abort();
}

static bool is_doomed(void) {
    static atomic_uint n_reads;

    return has("eio") && ++n_reads % 5 == 0;
}

static size_t shortened(size_t length) {
    return has("short") ? MAX(align_down(length / 2, UNIT), MIN(length, UNIT)) : length;
}

static int refuse(int error) {
    errno = error;
    return -1;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

int fcntl64(int fd, int command, ...) {
    va_list arguments;

    va_start(arguments, command);
    long argument = va_arg(arguments, long); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    if (command == F_SETFL && (argument & O_DIRECT) && has("no-direct"))
        return refuse(EINVAL);
    return (int)syscall(SYS_fcntl, fd, command, argument);
}

ssize_t pread64(int fd, void *to, size_t length, off64_t offset) {
    if (has("einval") && (syscall(SYS_fcntl, fd, F_GETFL) & O_DIRECT))
        return refuse(EINVAL);
    return is_doomed() ? refuse(EIO) : syscall(SYS_pread64, fd, to, shortened(length), offset);
}

ssize_t write(int fd, const void *from, size_t length) {
    char link[32], path[PATH_MAX] = "";

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    if (has("full") && readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, ".tmp"))
        return refuse(ENOSPC);
    return syscall(SYS_write, fd, from, length);
}

/* The kernel itself then gives the short count or the error. */
int io_uring_submit(struct io_uring *ring) {
    int (*submit)(struct io_uring *) = dlsym(RTLD_NEXT, "io_uring_submit");

    for (unsigned i = ring->sq.sqe_head; i != ring->sq.sqe_tail; i++) {
        struct io_uring_sqe *entry = &ring->sq.sqes[i & *ring->sq.kring_mask];

        entry->len = (unsigned)shortened(entry->len);
        if (has("einval"))
            entry->off = (uint64_t)INT64_MIN;
        if (is_doomed())
            entry->fd = -1;
    }
    return submit(ring);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
