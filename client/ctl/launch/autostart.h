/* The automatic daemon: one that expertctl starts for this user when none is running.
 *
 * It belongs to no command: later runs share it, and it exits when idle. Several commands may start one at
 * once. One daemon then gets the socket, the others exit, and every command connects to the one that is
 * left. */
#pragma once

#include <stdbool.h>

#include "client/ctl/remote/remote.h"

/* Opens `remote`. `ret_started` tells whether the daemon is one that this call started, with that
 * `arena_limit`, which may be ARENA_AUTO, or 0 to leave it to the user's configuration. */
int autostart_or_connect(Remote *remote, uint64_t arena_limit, bool *ret_started);
