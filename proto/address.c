#include "proto/address.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

const char *address_from_environment(void) {
    const char *path = secure_getenv("EXPERTD_SOCKET");

    return path && *path ? path : NULL;
}

static bool is_own_directory(const char *path) {
    struct stat status;

    return path && path[0] == '/' && stat(path, &status) == 0 && status.st_uid == geteuid();
}

SocketPath address_of_user_daemon(void) {
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    char usual[32];
    SocketPath path;

    /* A launcher may have cleared the variable, and su and sudo can leave it pointing at another user's. */
    snprintf(usual, sizeof(usual), "/run/user/%u", (unsigned)geteuid());
    runtime = is_own_directory(runtime) ? runtime : is_own_directory(usual) ? usual : NULL;
    if (runtime)
        snprintf(path.text, sizeof(path.text), "%s/expertd/expertd.sock", runtime);
    else
        snprintf(path.text, sizeof(path.text), "/tmp/expertd-%u/expertd.sock", (unsigned)geteuid());
    return path;
}

int address_fill(const char *path, struct sockaddr_un *ret) {
    if (!*path)
        return fail(EINVAL, "the socket's path is empty");
    if (strlen(path) >= sizeof(ret->sun_path))
        return fail(ENAMETOOLONG, "the socket's path %s is too long: the limit is %zu bytes", path,
                    sizeof(ret->sun_path) - 1);
    *ret = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(ret->sun_path, path, strlen(path));
    return 0;
}

int address_make_directory(const char *path) {
    SocketPath directory = address_of_user_daemon();
    bool system = strcmp(path, SYSTEM_SOCKET) == 0;
    struct stat status;

    if (!system && strcmp(path, directory.text) != 0)
        return 0;
    if (system)
        directory = (SocketPath){SYSTEM_SOCKET};
    *strrchr(directory.text, '/') = '\0';
    if ((mkdir(directory.text, 0700) < 0 ? errno != EEXIST : system && chmod(directory.text, 0755) < 0) ||
        lstat(directory.text, &status) < 0)
        return fail_errno("cannot create %s", directory.text);
    if (!system && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 022)))
        return fail(EPERM, "will not use %s: it is not a directory that only you can write to",
                    directory.text);
    return 0;
}

static int connect_to(const char *path) {
    struct sockaddr_un address;
    struct stat status;
    int r = address_fill(path, &address);

    if (r < 0)
        return r;

    int fd = fd_above_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd < 0)
        return fail_errno("cannot create a socket");
    if (connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0)
        return fd;

    r = fail_errno("cannot connect to %s", path);
    close(fd);
    if (stat(path, &status) == 0 && !S_ISSOCK(status.st_mode))
        return fail(ENOTSOCK, "cannot connect to %s: it is not a socket", path);
    return r;
}

/* The path may lie under /tmp, where someone else could have got there first and serve other weights. */
static int connect_to_user_daemon(const char *path) {
    struct ucred peer;
    socklen_t size = sizeof(peer);
    int fd = connect_to(path);

    if (fd < 0 || (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid()))
        return fd;
    close(fd);
    return fail(EACCES, "will not use %s: another user's process listens there", path);
}

bool address_is_vacant(int result) {
    return result == -ENOENT || result == -ECONNREFUSED;
}

int address_connect(const char *path) {
    if (!path)
        path = address_from_environment();

    SocketPath own = address_of_user_daemon();
    if (path)
        return strcmp(path, own.text) == 0 ? connect_to_user_daemon(path) : connect_to(path);

    int system = connect_to(SYSTEM_SOCKET);
    if (system >= 0)
        return system;

    int user = connect_to_user_daemon(own.text);
    if (!address_is_vacant(user))
        return user;
    if (address_is_vacant(system))
        return fail(ENOENT, "no daemon listens at %s or %s", SYSTEM_SOCKET, own.text);
    return fail(ENOENT, "cannot connect to %s (%s), and no daemon listens at %s", SYSTEM_SOCKET,
                strerror(-system), own.text);
}
