/* A command that runs with the preload library, for `run` and for the commands that watch one. */
#pragma once

#include "client/ctl/launch/child.h"
#include "client/ctl/remote/remote.h"
#include "proto/run_stats.h"

typedef struct {
    char **command;
    uint64_t arena_bytes; /* for a daemon that has to be started; 0 for the default */
    bool strict;

    Remote remote;       /* keeps an idle daemon from exiting */
    RunStats *run_stats; /* NULL if the command runs untouched */
    Child child;
} PagedCommand;

/* Checks the command, finds or starts a daemon, and sets up the environment. */
int paged_command_prepare(PagedCommand *paged);
/* Once the child has ended: says how it went, and returns the exit status. */
int paged_command_finish(PagedCommand *paged);
