/* Starts a daemon for this user when none is running. Later runs share it, and it exits when idle. */
#pragma once

#include <stdbool.h>

#include "client/ctl/remote/remote.h"

/* Opens `remote`. `ret_started` tells whether the daemon is one that this call started, with that `target`,
 * which may be ARENA_AUTO, or 0 to leave it to the user's configuration. */
int autostart_or_connect(Remote *remote, uint64_t target, bool *ret_started);
