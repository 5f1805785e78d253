#include "daemon/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/base/log.h"
#include "daemon/io/workers.h"

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static int adopt_from_systemd(Listener *listener, int n_fds, const char *wanted) {
    struct sockaddr_un address = {0};
    socklen_t size = sizeof(address);

    if (n_fds != 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, 1, NULL, 0) <= 0)
        return fail(EINVAL, "socket activation must pass one listening Unix stream socket");
    listener->fd = SD_LISTEN_FDS_START;
    if (fcntl(listener->fd, F_SETFL, O_NONBLOCK) < 0 ||
        getsockname(listener->fd, (struct sockaddr *)&address, &size) < 0)
        return fail_errno("cannot use the socket that systemd passed");
    memcpy(listener->path.text, address.sun_path, sizeof(address.sun_path));
    if (wanted && strcmp(wanted, listener->path.text) != 0)
        return fail(EINVAL, "cannot listen on %s: systemd passed %s", wanted, listener->path.text);
    lstat(listener->path.text, &listener->file);
    return 0;
}

/* Two daemons that start together must not both take the other's socket for a stale one.
 * The lock file stays behind: removing it would bring the race back. `held` is this daemon's lock, or -1. */
static int lock_path(Listener *listener, int held) {
    const char *path = listener->path.text;
    char name[sizeof(SocketPath) + sizeof(".lock")];
    struct stat named, ours;

    snprintf(name, sizeof(name), "%s.lock", path);
    bool still_ours =
        held >= 0 && fstat(held, &ours) == 0 && lstat(name, &named) == 0 && is_same_file(&named, &ours);
    listener->lock_fd = still_ours ? fcntl(held, F_DUPFD_CLOEXEC, 0)
                                   : open(name, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listener->lock_fd < 0)
        return fail_errno("cannot listen on %s", path);
    if (flock(listener->lock_fd, LOCK_EX | LOCK_NB) < 0)
        return fail(EADDRINUSE, "cannot listen on %s: another daemon is using it", path);
    return 0;
}

static int remove_stale_socket(const char *path) {
    int fd = address_connect(path);

    if (fd >= 0)
        close(fd);
    if (fd >= 0 || fd == -EAGAIN)
        return fail(EADDRINUSE, "cannot listen on %s: another daemon is using it", path);
    if (fd == -ECONNREFUSED)
        unlink(path);
    return 0;
}

static int bind_own(Listener *listener, const char *path, int held_lock) {
    struct sockaddr_un address;
    struct stat status;
    int r = address_fill(path, &address);

    if (r < 0)
        return r;
    if (lstat(path, &status) == 0 && !S_ISSOCK(status.st_mode))
        return fail(EEXIST, "cannot listen on %s: it exists and is not a socket", path);
    snprintf(listener->path.text, sizeof(listener->path.text), "%s", path);
    r = address_make_directory(path);
    if (r == 0)
        r = lock_path(listener, held_lock);
    if (r == 0)
        r = remove_stale_socket(path);
    if (r < 0)
        return r;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return fail_errno("cannot create a socket");

    /* Only the owner may connect, until an administrator lets others. */
    if (fchmod(fd, S_IRUSR | S_IWUSR) < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        chmod(path, S_IRUSR | S_IWUSR) < 0 || lstat(path, &listener->file) < 0 || listen(fd, SOMAXCONN) < 0) {
        r = fail_errno("cannot listen on %s", path);
        close(fd);
    } else {
        listener->fd = fd;
    }
    return r;
}

int listener_open(Listener *listener, const char *path) {
    SocketPath own = address_of_user_daemon();
    int n_fds = sd_listen_fds(1);

    *listener = (Listener){.fd = -1, .lock_fd = -1};
    if (n_fds > 0)
        return adopt_from_systemd(listener, n_fds, path);
    if (!path)
        path = address_from_environment();
    if (!path)
        path = geteuid() == 0 ? SYSTEM_SOCKET : own.text;
    return bind_own(listener, path, -1);
}

void listener_close(Listener *listener) {
    struct stat named;

    if (listener->fd >= 0 && listener->lock_fd >= 0 && lstat(listener->path.text, &named) == 0 &&
        is_same_file(&named, &listener->file))
        unlink(listener->path.text);
    if (listener->fd >= 0)
        close(listener->fd);
    if (listener->lock_fd >= 0)
        close(listener->lock_fd);
    listener->fd = listener->lock_fd = -1;
}

typedef struct SocketInspection {
    Job job;
    Listener *listener;
    Listener old, new; /* the worker reads the first, which is a copy, and may make the second */
    JobResult outcome;
    void (*replaced)(void *userdata);
    void *userdata;
} SocketInspection;

static int make_again(const Listener *old, Listener *new) {
    if (old->lock_fd < 0)
        return fail(ENOENT, "only systemd can make it again; restart the socket's unit");

    int r = bind_own(new, old->path.text, old->lock_fd);
    if (r < 0) {
        listener_close(new);
        return r;
    }
    /* An administrator may have let others connect. */
    if (chown(old->path.text, (uid_t)-1, old->file.st_gid) == 0)
        chmod(old->path.text, old->file.st_mode & ACCESSPERMS);
    lstat(old->path.text, &new->file);
    return 0;
}

static void inspection_run(Job *job) {
    SocketInspection *inspection = CONTAINER_OF(job, SocketInspection, job);
    struct stat named;

    if (lstat(inspection->old.path.text, &named) == 0 && is_same_file(&named, &inspection->old.file))
        inspection->old.file = named;
    else
        job_result_keep(&inspection->outcome, make_again(&inspection->old, &inspection->new));
}

static void inspection_done(Job *job) {
    SocketInspection *inspection = CONTAINER_OF(job, SocketInspection, job);
    Listener *listener = inspection->listener;
    bool is_lost = job_result_take(&inspection->outcome) < 0;

    if (is_lost && !listener->is_lost)
        log_line(LOG_ERR, "new clients cannot reach this daemon, as its socket has gone: %s", error_text());
    listener->is_lost = is_lost;
    listener->file = inspection->old.file;
    listener->inspection = NULL;
    if (inspection->new.fd >= 0 && listener->fd >= 0) {
        *listener = inspection->new;
        inspection->replaced(inspection->userdata);
        workers_close(inspection->old.fd, NULL);
        workers_close(inspection->old.lock_fd, NULL);
        log_line(LOG_NOTICE, "%s had gone; listening there again", listener->path.text);
    } else {
        listener_close(&inspection->new);
    }
    free(inspection);
}

void listener_inspect(Listener *listener, void (*replaced)(void *userdata), void *userdata) {
    SocketInspection *inspection =
        listener->inspection || !listener->file.st_ino ? NULL : malloc(sizeof(*inspection));

    if (!inspection)
        return;
    *inspection = (SocketInspection){
        .job = {.run = inspection_run, .done = inspection_done},
        .listener = listener,
        .old = *listener,
        .new = {.fd = -1, .lock_fd = -1},
        .replaced = replaced,
        .userdata = userdata,
    };
    listener->inspection = inspection;
    workers_submit(&inspection->job);
}
