#include "client/lib/mappings.h"

#include <errno.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

/* poll() keeps a socket open, and does not wake when the host closes its descriptor. A look each second
 * costs nothing, and the daemon soon learns that the client has gone. */
#define LOOK_AGAIN_MS 1000

/* It guards the lists. Nothing under it may call mmap() or munmap(), since the preload library's versions of
 * those take a lock that fork() takes too. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, Mappings) in_process;

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static bool blank(const Mapping *mapping) {
    long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;

    return syscall(SYS_mmap, mapping->bytes, mapping->size, (long)PROT_READ, flags, -1L, 0L) != -1;
}

static void blank_all(Mappings *mappings) {
    bool all_blank = true;
    Mapping *directory;

    mappings->blanked = true;
    LIST_FOREACH (directory, &mappings->directories, in_list)
        all_blank &= blank(directory);
    if (all_blank && mappings->arena.bytes)
        blank(&mappings->arena);
}

static void let_go_in_child(void) {
    Mappings *mappings;

    LIST_FOREACH (mappings, &in_process, in_process) {
        mappings->has_thread = false;
        blank_all(mappings);
        descriptor_close(mappings->socket);
    }
    unlock();
}

static void guard_forks(void) {
    pthread_atfork(lock, unlock, let_go_in_child);
}

static void *await_hangup(void *argument) {
    Mappings *mappings = argument;
    struct pollfd hangup = {.events = POLLRDHUP};

    while ((hangup.fd = descriptor_check(mappings->socket)) >= 0 && poll(&hangup, 1, LOOK_AGAIN_MS) <= 0)
        continue;
    lock();
    blank_all(mappings);
    unlock();
    return NULL;
}

void mappings_init(Mappings *mappings, Descriptor *socket) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, guard_forks);
    *mappings = (Mappings){.socket = socket};
    lock();
    LIST_INSERT_HEAD(&in_process, mappings, in_process);
    unlock();
}

static int map(int fd, size_t size, Mapping *ret) {
    struct stat status;
    int r = 0;

    *ret = (Mapping){.size = size};
    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size < size)
        r = fail(EPROTO, "the daemon's shared memory is smaller than it should be");
    else if (!(ret->bytes = map_huge_aligned(fd, size, PROT_READ)))
        r = fail_errno("cannot map the daemon's shared memory");
    close(fd);
    return r;
}

static void unmap(Mapping *mapping) {
    if (mapping->bytes)
        munmap(mapping->bytes, mapping->size);
    mapping->bytes = NULL;
}

int mappings_add_arena(Mappings *mappings, int fd, size_t size) {
    int r = map(fd, size, &mappings->arena);

    if (r == 0)
        r = thread_start(&mappings->thread, "expertd-hangup", await_hangup, mappings);
    mappings->has_thread = r == 0;
    return r;
}

int mappings_add(Mappings *mappings, Mapping *directory, int fd, size_t size) {
    int r = map(fd, size, directory);

    if (r < 0)
        return r;
    lock();
    /* A live directory beside a blanked arena would vouch for zeros. */
    bool too_late = mappings->blanked;
    if (!too_late)
        LIST_INSERT_HEAD(&mappings->directories, directory, in_list);
    unlock();
    if (!too_late)
        return 0;
    unmap(directory);
    return fail(ECONNRESET, "the connection was closed");
}

void mappings_remove(Mapping *directory) {
    if (!directory->bytes)
        return;
    lock();
    LIST_REMOVE(directory, in_list);
    unlock();
    unmap(directory);
}

void mappings_deinit(Mappings *mappings) {
    Mapping *directory;

    if (!mappings->socket)
        return;
    if (mappings->has_thread) {
        int socket = descriptor_check(mappings->socket);

        if (socket >= 0)
            shutdown(socket, SHUT_RDWR);
        pthread_join(mappings->thread, NULL);
    }
    lock();
    LIST_REMOVE(mappings, in_process);
    unlock();
    LIST_FOREACH (directory, &mappings->directories, in_list)
        unmap(directory);
    unmap(&mappings->arena);
    *mappings = (Mappings){0};
}
