/* A command that runs with the preload library, under `run` or `trace`. */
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
/* Call this after the child has ended. Prints the summary, and returns the exit status. */
int paged_command_finish(PagedCommand *paged);
