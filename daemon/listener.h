/* The listening socket: systemd's if it passed one, else the daemon's own. */
#pragma once

#include "proto/address.h"

typedef struct {
    int fd;
    int lock_fd; /* held for as long as the daemon owns the path; -1 for systemd's socket */
    SocketPath path;
} Listener;

/* With no `path`: $EXPERTD_SOCKET, else the system's socket for root and the user's for others. */
int listener_open(Listener *listener, const char *path);
void listener_close(Listener *listener);
