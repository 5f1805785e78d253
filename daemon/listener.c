#include "daemon/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/error.h"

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
    return 0;
}

/* Two daemons that start together must not both take the other's socket for a stale one.
 * The lock file stays behind: removing it would bring the race back. */
static int lock_path(Listener *listener) {
    const char *path = listener->path.text;
    char name[sizeof(SocketPath) + sizeof(".lock")];

    snprintf(name, sizeof(name), "%s.lock", path);
    listener->lock_fd = open(name, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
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

static int bind_own(Listener *listener, const char *path) {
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
        r = lock_path(listener);
    if (r == 0)
        r = remove_stale_socket(path);
    if (r < 0)
        return r;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return fail_errno("cannot create a socket");

    /* Whoever may connect can read every cached weight, so only the owner may, until told otherwise. */
    mode_t mask = umask(0177);
    if (bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 || listen(fd, SOMAXCONN) < 0) {
        r = fail_errno("cannot listen on %s", path);
        close(fd);
    } else {
        listener->fd = fd;
    }
    umask(mask);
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
    return bind_own(listener, path);
}

void listener_close(Listener *listener) {
    if (listener->fd >= 0 && listener->lock_fd >= 0)
        unlink(listener->path.text);
    if (listener->fd >= 0)
        close(listener->fd);
    if (listener->lock_fd >= 0)
        close(listener->lock_fd);
    listener->fd = listener->lock_fd = -1;
}
