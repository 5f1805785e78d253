/* Decides, after each event, what the devices and the arena do next. */
#pragma once

#include "daemon/core/daemon.h"

/* Returns the time by which it wants to be called again. That is NEVER if only an event can give it work. */
uint64_t scheduler_work(Daemon *daemon, uint64_t now);
