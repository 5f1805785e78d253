/* Preloaded into the daemon, to make system calls misbehave. $FAULTS lists any of:
 *
 *     no-uring      io_uring_setup() is denied by seccomp
 *     no-direct     O_DIRECT cannot be set
 *     einval        O_DIRECT can be set, but reads with it fail
 *     short         reads of slices stop halfway
 *     eio           every fifth read of a slice fails
 *     eagain        io_uring answers every fifth read with EAGAIN
 *     full          writes to temporary files find no space
 *     killed        the process is killed as it writes to a temporary file
 *     paused        the process stops itself as it submits its fiftieth read
 *     corrupt       a slice is read from the wrong place now and then
 *     pages-N       the kernel seems to have pages of N KiB
 *     turns         nothing fails, but the work of each turn of the event loop is logged */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <protobuf-c/protobuf-c.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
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

static bool strikes(const char *fault) {
    static atomic_uint n_reads;

    return has(fault) && ++n_reads % 5 == 0;
}

/* Slices are read into the arena. The samples for a fingerprint are not. */
static bool is_in_arena(const void *address) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX + 128], *dash;
    bool found = false;

    if (!maps)
        abort();
    while (!found && fgets(line, sizeof(line), maps))
        found = strstr(line, "expertd-arena") && strtoul(line, &dash, 16) <= (uintptr_t)address &&
                (uintptr_t)address < strtoul(dash + 1, NULL, 16);
    fclose(maps);
    return found;
}

static bool is_temporary(int fd) {
    char link[32], path[PATH_MAX] = "";

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, ".tmp");
}

/* A descriptor that never has anything to read. */
static int silent_fd;

__attribute__((constructor)) static void open_silent_fd(void) {
    silent_fd = has("eagain") ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
}

static size_t shortened(size_t length) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    size_t kept = has("short") ? MAX(align_down(length / 2, UNIT), MIN(length, UNIT)) : length;

    if (kept < length && !atomic_flag_test_and_set(&said))
        fputs("a read was cut short\n", stderr);
    return kept;
}

static int refuse(int error) {
    errno = error;
    return -1;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

int getpagesize(void) {
    return has("pages-64") ? 64 << 10 : has("pages-16") ? 16 << 10 : (int)sysconf(_SC_PAGESIZE);
}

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
    if (!(has("eio") || has("short")) || !is_in_arena(to))
        return syscall(SYS_pread64, fd, to, length, offset);
    return strikes("eio") ? refuse(EIO) : syscall(SYS_pread64, fd, to, shortened(length), offset);
}

ssize_t write(int fd, const void *from, size_t length) {
    if (has("full") && is_temporary(fd))
        return refuse(ENOSPC);
    if (has("killed") && is_temporary(fd))
        kill(getpid(), SIGKILL);
    return syscall(SYS_write, fd, from, length);
}

/* The kernel itself then gives the short count or the error. */
static void spoil_reads(struct io_uring *ring) {
    static atomic_uint n_reads;

    for (unsigned i = ring->sq.sqe_head; i != ring->sq.sqe_tail; i++) {
        struct io_uring_sqe *entry = &ring->sq.sqes[i & *ring->sq.kring_mask];

        if (entry->opcode != IORING_OP_READ || entry->len < UNIT)
            continue;
        if (has("paused") && ++n_reads == 50)
            raise(SIGSTOP);
        entry->len = (unsigned)shortened(entry->len);
        if (has("einval"))
            entry->off = (uint64_t)INT64_MIN;
        if (strikes("corrupt"))
            entry->off -= UNIT;
        if (strikes("eio"))
            entry->fd = -1;
        if (strikes("eagain")) {
            entry->fd = silent_fd;
            entry->rw_flags = RWF_NOWAIT;
            fputs("faults: EAGAIN\n", stderr);
        }
    }
}

int io_uring_submit_and_wait(struct io_uring *ring, unsigned n_awaited) {
    __typeof__(io_uring_submit_and_wait) *next = dlsym(RTLD_NEXT, "io_uring_submit_and_wait");

    spoil_reads(ring);
    return next(ring, n_awaited);
}

/* A turn of the event loop is what the main thread does between two waits. Its work is counted in messages
 * unpacked, and in calls to the allocator, of which each slice that comes or goes takes at least one. */
static _Thread_local __attribute__((tls_model("initial-exec"))) struct {
    unsigned allocator_calls, messages;
    uint64_t began_at; /* in microseconds of processor time, for the benchmark */
    bool looking_up;
} thread;

/* dlsym() may itself use the allocator. It then gets NULL, and copes. */
static void *next_function(void *_Atomic *cache, const char *name) {
    if (!*cache && !thread.looking_up) {
        thread.looking_up = true;
        *cache = dlsym(RTLD_NEXT, name);
        thread.looking_up = false;
    }
    return *cache;
}

void *malloc(size_t size) {
    static void *_Atomic cache;
    void *(*next)(size_t) = next_function(&cache, "malloc");

    thread.allocator_calls++;
    return next ? next(size) : NULL;
}

void *calloc(size_t n, size_t size) {
    static void *_Atomic cache;
    void *(*next)(size_t, size_t) = next_function(&cache, "calloc");

    thread.allocator_calls++;
    return next ? next(n, size) : NULL;
}

void free(void *pointer) {
    static void *_Atomic cache;
    void (*next)(void *) = next_function(&cache, "free");

    thread.allocator_calls++;
    if (next)
        next(pointer);
}

ProtobufCMessage *protobuf_c_message_unpack(const ProtobufCMessageDescriptor *descriptor,
                                            ProtobufCAllocator *allocator, size_t size,
                                            const uint8_t *bytes) {
    static void *_Atomic cache;
    __typeof__(protobuf_c_message_unpack) *next = next_function(&cache, "protobuf_c_message_unpack");

    thread.messages += strcmp(descriptor->short_name, "ToDaemon") == 0;
    return next(descriptor, allocator, size, bytes);
}

static uint64_t thread_microseconds(void) {
    struct timespec time;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * 1000000 + (uint64_t)time.tv_nsec / 1000;
}

static void end_turn(void) {
    if (!has("turns") || gettid() != getpid())
        return;
    fprintf(stderr, "faults: a turn of %u allocator calls and %u messages in %" PRIu64 " us\n",
            thread.allocator_calls, thread.messages, thread_microseconds() - thread.began_at);
    thread.allocator_calls = thread.messages = 0;
    thread.began_at = thread_microseconds();
}

int epoll_wait(int fd, struct epoll_event *events, int n_events, int timeout) {
    end_turn();
    return epoll_pwait(fd, events, n_events, timeout, NULL);
}

int epoll_pwait2(int fd, struct epoll_event *events, int n_events, const struct timespec *timeout,
                 const sigset_t *mask) {
    end_turn();
    return (int)syscall(SYS_epoll_pwait2, fd, events, n_events, timeout, mask, _NSIG / 8);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
