/* Starts an automatic daemon again when it is lost while a command runs, unless `expertctl stop` ended it.
 * A PagedCommand owns it. */
#pragma once

#include "client/ctl/remote/remote.h"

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
