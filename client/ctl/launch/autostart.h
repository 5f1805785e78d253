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

/* Starts an automatic daemon again when it is lost while a command runs, unless `expertctl stop` ended it. */
typedef struct {
    Remote *remote;
    uint64_t arena_limit; /* for the next daemon */
    bool is_watching;     /* the remote waits for the answer to an AwaitStop */
    uint64_t restart_at;  /* 0 unless a restart is due */
    uint64_t pause, connected_at;
    uint64_t oom_kills; /* those that have been accounted for */
} Supervisor;

/* It does nothing unless the remote's daemon is automatic. The remote is then of no use for anything else. */
void supervisor_begin(Supervisor *supervisor, Remote *remote);
/* Looks after the daemon until `fd` is readable. */
void supervisor_wait(Supervisor *supervisor, int fd, bool may_restart);
