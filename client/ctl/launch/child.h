/* Runs a command as if it had taken this process's place: it gets the signals, and its status is passed on.
 */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

/* A shell's status for a command that a signal killed is this plus the signal. */
#define STATUS_SIGNALLED 128

typedef struct {
    pid_t pid;
    int signals;    /* a descriptor that is readable when child_poll() has work */
    int status;     /* the exit status, once it has ended */
    int signal;     /* the one that killed it, or 0 */
    bool is_ending; /* it has been asked to end */
} Child;

/* On failure, `status` is what a shell would give. */
int child_start(Child *child, char **command);
/* Waits for one signal and handles it. Returns true once the command has ended. */
bool child_poll(Child *child);
/* Returns the command's exit status. If Ctrl-C killed the command, this process dies of the same signal, so
 * that a shell's loop stops. */
int child_exit_status(const Child *child);
