/* Gives each peer its turns, and hands each message to the module that it is for. A turn handles a few
 * messages at most, so that a flood from one peer cannot keep the others waiting. A peer with more to do
 * goes to the back of the backlog. */
#pragma once

#include "daemon/core/daemon.h"

/* Takes `fd`, a new connection. */
void turns_accept(Daemon *daemon, int fd);
/* Gives a turn to the first peer of the backlog, if there is one. */
void turns_serve_backlog(Daemon *daemon);
