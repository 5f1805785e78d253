/* Carries out what the cache decides: it starts the pieces, the commits and the releases, and reports the
 * end of each piece. It owns a piece while that is in flight. The event loop runs it after each event, and
 * a device's thread after ending reads. */
#pragma once

#include "daemon/core/daemon.h"

/* Returns the time by which it wants to be called again. That is NEVER if only an event can give it work. */
uint64_t scheduler_work(Daemon *daemon, uint64_t now);
