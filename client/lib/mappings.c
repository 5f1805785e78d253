#include "client/lib/mappings.h"

#include <errno.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

static int mapping_map(Mapping *mapping, int fd, size_t size) {
    struct stat status;
    int r = 0;

    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size < size)
        r = fail(EPROTO, "the daemon's shared memory is smaller than it should be");
    else if (!(mapping->bytes = map_huge_aligned(fd, size, PROT_READ)))
        r = fail_errno("cannot map the daemon's shared memory");
    mapping->size = size;
    close(fd);
    return r;
}

static void mapping_unmap(Mapping *mapping) {
    munmap(mapping->bytes, mapping->size);
    mapping->bytes = NULL;
}

static bool mapping_blank(Mapping *mapping) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;

    return mmap(mapping->bytes, mapping->size, PROT_READ, flags, -1, 0) != MAP_FAILED;
}

static void *watch(void *argument) {
    Mappings *mappings = argument;
    struct pollfd hangup = {mappings->socket, POLLRDHUP, 0};
    bool all_blank = true;
    Mapping *directory;

    while (poll(&hangup, 1, -1) < 0 && errno == EINTR)
        continue;
    pthread_mutex_lock(&mappings->lock);
    mappings->hung_up = true;
    LIST_FOREACH (directory, &mappings->directories, in_list)
        all_blank &= mapping_blank(directory);
    if (all_blank)
        mapping_blank(&mappings->arena);
    pthread_mutex_unlock(&mappings->lock);
    return NULL;
}

int mappings_open(Mappings *mappings, int socket, int fd, size_t size) {
    *mappings = (Mappings){.lock = PTHREAD_MUTEX_INITIALIZER, .socket = socket};

    int r = mapping_map(&mappings->arena, fd, size);
    if (r < 0)
        return r;
    r = thread_start(&mappings->watcher, "expertd-watch", watch, mappings);
    if (r < 0)
        mapping_unmap(&mappings->arena);
    return r;
}

int mappings_add(Mappings *mappings, Mapping *directory, int fd, size_t size) {
    int r = mapping_map(directory, fd, size);

    if (r < 0)
        return r;
    pthread_mutex_lock(&mappings->lock);
    /* A live directory beside a blanked arena would vouch for zeros. */
    bool too_late = mappings->hung_up;
    if (!too_late)
        LIST_INSERT_HEAD(&mappings->directories, directory, in_list);
    pthread_mutex_unlock(&mappings->lock);
    if (!too_late)
        return 0;
    mapping_unmap(directory);
    return fail(ECONNRESET, "the connection was closed");
}

void mappings_remove(Mappings *mappings, Mapping *directory) {
    pthread_mutex_lock(&mappings->lock);
    LIST_REMOVE(directory, in_list);
    pthread_mutex_unlock(&mappings->lock);
    mapping_unmap(directory);
}

void mappings_close(Mappings *mappings, bool inherited) {
    Mapping *directory;

    if (!mappings->arena.bytes)
        return;
    if (!inherited) {
        shutdown(mappings->socket, SHUT_RDWR);
        pthread_join(mappings->watcher, NULL);
    }
    LIST_FOREACH (directory, &mappings->directories, in_list)
        mapping_unmap(directory);
    mapping_unmap(&mappings->arena);
    mappings->hung_up = false;
}
