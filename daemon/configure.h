/* Changes to a running daemon's settings. A call that fails changes nothing. */
#pragma once

#include "daemon/daemon.h"

/* Reads the configuration file again. It may stall, so it is for workers. */
int configure_read(const Daemon *daemon, Settings *ret);
/* Takes the result of that, applies the settings if it succeeded, and logs the outcome. */
int configure_adopt(Daemon *daemon, int result, const Settings *new);
/* Does both, with nobody waiting for the result. */
void configure_reload(Daemon *daemon);

/* Tells systemd how the daemon is doing. */
void configure_tell_status(const Daemon *daemon);
