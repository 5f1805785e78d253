#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

#define LARGEST_HUGE_PAGE (32 * MIB)
/* The kernel allows no shorter one. */
#define SHORTEST_TURN (100 * MICROSECOND)

int fd_above_stdio(int fd) {
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;

    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), code = errno;
    close(fd);
    errno = code;
    return moved;
}

const char *fd_path(int fd, char buffer[PATH_MAX]) {
    char link[32];

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, buffer, PATH_MAX - 1);
    if (length > 0)
        buffer[length] = '\0';
    else
        snprintf(buffer, PATH_MAX, "descriptor %d", fd);
    return buffer;
}

int fd_reopen_read_only(int fd) {
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    int reopened = fd_above_stdio(open(path, O_RDONLY | O_CLOEXEC));
    return reopened < 0 ? fail_errno("cannot reopen %s", path) : reopened;
}

/* It is what one page of a page table maps. */
static uint64_t kernels_huge_page(void) {
    uint64_t page = (uint64_t)getpagesize();

    return page * (page / sizeof(void *));
}

bool huge_pages_are_used(void) {
    return kernels_huge_page() <= LARGEST_HUGE_PAGE;
}

uint64_t huge_page_size(void) {
    return huge_pages_are_used() ? kernels_huge_page() : 2 * MIB;
}

void *map_huge_aligned(int fd, size_t size, int protection) {
    size = align_up(size, (uint64_t)getpagesize());

    char *space =
        mmap(NULL, size + huge_page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED)
        return NULL;

    size_t head = align_up((uintptr_t)space, huge_page_size()) - (uintptr_t)space;
    if (mmap(space + head, size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        int code = errno;
        munmap(space, size + huge_page_size());
        errno = code;
        return NULL;
    }
    if (head)
        munmap(space, head);
    munmap(space + head + size, huge_page_size() - head);
    /* Gigabytes of other people's weights do not belong in a core dump. */
    madvise(space + head, size, MADV_DONTDUMP);
    return space + head;
}

void futex_wait(const _Atomic uint32_t *word, uint32_t seen, uint64_t timeout) {
    struct timespec span = timespec_of(timeout);

    syscall(SYS_futex, word, FUTEX_WAIT, seen, timeout ? &span : NULL);
}

void futex_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX);
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code)
        return fail(code, "cannot start a thread: %s", strerror(code));
    pthread_setname_np(*thread, name);
    return 0;
}

void thread_prefer_short_turns(void) {
    /* This is the kernel's struct sched_attr, which glibc declares only since 2.41. */
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};

    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) < 0 ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = SHORTEST_TURN;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}
