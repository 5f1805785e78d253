/* A command that runs with the preload library, under `run`, `trace` or `bench`.
 *
 * It is prepared, started, polled or waited for, and finished, in that order. Unless it is strict,
 * whatever runs without expertd runs here too, and a notice says why if it is not paged. The command's
 * processes count their work in `run_stats`, which they share with this one. While they run, this process:
 *
 * - passes signals on;
 * - reads `mailbox`, a pipe on which the library asks for a daemon of the user's own, and repeats a notice
 *   if the program's standard error leads elsewhere;
 * - looks for a llama.cpp that has lost the library, whenever `timer` expires. */
#pragma once

#include "client/ctl/launch/child.h"
#include "client/ctl/launch/descendants.h"
#include "client/ctl/launch/supervisor.h"
#include "client/ctl/output/verdict.h"
#include "proto/run_stats.h"

typedef struct {
    char **command;
    uint64_t arena_limit; /* of an automatic daemon; 0 if the user gave none */
    bool strict, is_verbose;
    const char *program;  /* the file to run; NULL if that is the command's first word */
    RunSettings settings; /* Those of the arena are filled in from the daemon. */

    Remote remote;       /* keeps an idle daemon from exiting */
    RunStats *run_stats; /* NULL if the command runs untouched */
    Child child;
    Supervisor supervisor;

    /* It is called when `remote` has become the user's own daemon, before any client uses that. It may be
     * NULL. */
    void (*on_own_daemon)(void *userdata);
    void *userdata;

    int mailbox, timer;
    Descendants descendants;
    uint64_t look_interval;
    bool has_refused; /* It has ended a process that was not paged. */
} PagedCommand;

/* Adds what `remote` says of its arena. */
void run_settings_take_arena(RunSettings *settings, const Remote *remote);

/* Checks the command, finds or starts a daemon, and sets up the environment. Unless it is
 * strict, a command that cannot be paged gets a notice and is left untouched. */
int paged_command_prepare(PagedCommand *paged);
/* On failure, the child's `status` is what a shell would give. */
int paged_command_start(PagedCommand *paged);
/* Handles what has made the child's `events` readable. Returns true once the command has ended. */
bool paged_command_poll(PagedCommand *paged);
/* Returns when the child has ended. Meanwhile it keeps an automatic daemon running. */
void paged_command_wait(PagedCommand *paged);
/* Judges what `run_stats` has counted for the process `pid`. There is no verdict without a daemon. */
SpeedVerdict paged_command_verdict(const PagedCommand *paged, pid_t pid, Phase phase);
/* Call this after the child has ended. Prints the summary, and returns the exit status. */
int paged_command_finish(PagedCommand *paged);
