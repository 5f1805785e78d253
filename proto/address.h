/* Where the daemon listens, and how a client finds it. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#define SYSTEM_SOCKET "/run/expertd/expertd.sock"

typedef struct {
    char text[256];
} SocketPath;

/* $EXPERTD_SOCKET, or NULL if it is unset or empty. */
const char *address_from_environment(void);
SocketPath address_of_user_daemon(void);
int address_fill(const char *path, struct sockaddr_un *ret);
/* Makes the directory of the system's or the user's socket. Any other path's must exist already. */
int address_make_directory(const char *path);

/* Connects to `path`, or without one to $EXPERTD_SOCKET, or without that to the system's daemon or else the
 * user's. Returns a non-blocking socket. */
int address_connect(const char *path);

/* Whether a result of address_connect() means only that no daemon runs. */
bool address_is_vacant(int result);
