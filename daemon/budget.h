/* Keeps the cache's budget between ArenaMin and the target, as close to the target as the memory allows. */
#pragma once

#include "daemon/daemon.h"

/* The cache and the event loop must exist. */
int budget_start(Daemon *daemon);
/* Sets the target, which may be ARENA_AUTO, and the least budget. */
int budget_resize(Daemon *daemon, uint64_t target, uint64_t least);
/* Logs it if pins have begun or ceased to give way. */
void budget_tell_of_pins(Daemon *daemon);
/* "Arena", "ArenaMax", "ArenaMin", or the name of a memory limit. */
MemoryVerdict budget_reason(Daemon *daemon);
