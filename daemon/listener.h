/* The listening socket: systemd's if it passed one, else the daemon's own. The server owns it. A lock
 * beside the path keeps two daemons from taking each other's socket. */
#pragma once

#include <sys/stat.h>

#include "proto/address.h"

typedef struct {
    int fd;
    int lock_fd; /* held for as long as the daemon owns the path; -1 for systemd's socket */
    SocketPath path;
    struct stat file; /* of the socket, when it was last seen at the path; zeroed if it never was */
    bool is_lost;     /* it is no longer there and could not be made again, and the log has said so */
    struct SocketInspection *inspection; /* NULL unless one is under way */
} Listener;

/* With no `path`: $EXPERTD_SOCKET, else the system's socket for root and the user's for others. */
int listener_open(Listener *listener, const char *path);
/* It removes the socket only if that is still this daemon's. */
void listener_close(Listener *listener);

/* Has a worker make the socket again if it has been deleted. `replaced` is then called with the new `fd`. */
void listener_inspect(Listener *listener, void (*replaced)(void *userdata), void *userdata);
