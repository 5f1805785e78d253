/* A command that runs as if it had taken this process's place: it gets each signal once, its status is
 * passed on, and it dies if this process does.
 *
 * llama-server aborts on a second SIGTERM, so a signal that the command has already had must not be passed
 * on. But nothing in a signal says who else got it. So a small process, the witness, stands beside the
 * command, in its process group and cgroup and with its arguments. Whoever signals a whole group, a unit,
 * or every process that matches a pattern, hits the witness as well, and a signal is passed on only if the
 * witness did not get it. It is a program of its own, so that looking for expertctl by name or by file
 * does not find it. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    pid_t pid;
    int reports;            /* -1 if there is no witness */
    uint64_t seen_at[NSIG]; /* 0 unless a report is waiting for its signal */
} Witness;

/* A shell's status for a command that a signal killed is this plus the signal. */
#define STATUS_SIGNALLED 128

typedef struct {
    pid_t pid;
    int signals;
    int events;     /* a descriptor that is readable when child_poll() has work */
    int status;     /* the exit status, once it has ended */
    int signal;     /* the one that killed it, or 0 */
    bool is_ending; /* it has been asked to end */
    Witness witness;
} Child;

/* On failure, `status` is what a shell would give. */
int child_start(Child *child, const char *program, char **command);
/* Has `events` be readable whenever `fd` is, too. */
int child_watch(const Child *child, int fd);
/* Handles what has made `events` readable. Returns true once the command has ended. */
bool child_poll(Child *child);
/* Returns the command's exit status. If a signal killed the command, this process dies of the same one: a
 * shell's loop stops at Ctrl-C, and systemd takes SIGTERM for a clean end, but not status 143. */
int child_exit_status(const Child *child);
