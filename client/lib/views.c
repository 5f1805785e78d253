#include "client/lib/views.h"

#include <errno.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

static int view_map(View *view, int fd, size_t size) {
    struct stat status;
    int r = 0;

    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size < size)
        r = fail(EPROTO, "the daemon's shared memory is smaller than it should be");
    else if (!(view->bytes = map_huge_aligned(fd, size, PROT_READ)))
        r = fail_errno("cannot map the daemon's shared memory");
    view->size = size;
    close(fd);
    return r;
}

static void view_unmap(View *view) {
    munmap(view->bytes, view->size);
    view->bytes = NULL;
}

static bool view_blank(View *view) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;

    return mmap(view->bytes, view->size, PROT_READ, flags, -1, 0) != MAP_FAILED;
}

static void *watch(void *argument) {
    Views *views = argument;
    struct pollfd hangup = {views->socket, POLLRDHUP, 0};
    bool all_blank = true;
    View *directory;

    while (poll(&hangup, 1, -1) < 0 && errno == EINTR)
        continue;
    pthread_mutex_lock(&views->lock);
    views->hung_up = true;
    LIST_FOREACH (directory, &views->directories, link)
        all_blank &= view_blank(directory);
    if (all_blank)
        view_blank(&views->arena);
    pthread_mutex_unlock(&views->lock);
    return NULL;
}

int views_open(Views *views, int socket, int fd, size_t size) {
    *views = (Views){.lock = PTHREAD_MUTEX_INITIALIZER, .socket = socket};

    int r = view_map(&views->arena, fd, size);
    if (r < 0)
        return r;
    r = thread_start(&views->watcher, "expertd-watch", watch, views);
    if (r < 0)
        view_unmap(&views->arena);
    return r;
}

int views_add(Views *views, View *directory, int fd, size_t size) {
    int r = view_map(directory, fd, size);

    if (r < 0)
        return r;
    pthread_mutex_lock(&views->lock);
    /* A live directory beside a blanked arena would vouch for zeros. */
    bool too_late = views->hung_up;
    if (!too_late)
        LIST_INSERT_HEAD(&views->directories, directory, link);
    pthread_mutex_unlock(&views->lock);
    if (!too_late)
        return 0;
    view_unmap(directory);
    return fail(ECONNRESET, "the connection was closed");
}

void views_remove(Views *views, View *directory) {
    pthread_mutex_lock(&views->lock);
    LIST_REMOVE(directory, link);
    pthread_mutex_unlock(&views->lock);
    view_unmap(directory);
}

void views_close(Views *views, bool inherited) {
    View *directory;

    if (!views->arena.bytes)
        return;
    if (!inherited) {
        shutdown(views->socket, SHUT_RDWR);
        pthread_join(views->watcher, NULL);
    }
    LIST_FOREACH (directory, &views->directories, link)
        view_unmap(directory);
    view_unmap(&views->arena);
    views->hung_up = false;
}
