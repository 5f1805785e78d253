/* Tells a signal for expertctl alone from one that its command has had too.
 *
 * llama-server aborts on a second SIGTERM, and nothing in a signal says who else got it. So a small process
 * stands beside the command, in its process group and cgroup and with its arguments. Whoever signals a whole
 * group, a unit, or every process that matches a pattern, hits that witness as well. It is a program of its
 * own, so that looking for expertctl by name or by file does not find it. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    pid_t pid;
    int reports;            /* -1 if there is no witness */
    uint64_t seen_at[NSIG]; /* 0 unless a report is waiting for its signal */
} Witness;

/* It watches the signals that are blocked now. If it cannot be started, it sees none. */
void witness_start(Witness *witness, char **command);
/* Reads the reports that have come. Call it whenever `reports` is readable. */
void witness_listen(Witness *witness);
/* Whether the witness got the signal that has just come from `sender`. It waits a little for the answer. */
bool witness_saw(Witness *witness, int number, pid_t sender);
void witness_stop(Witness *witness);
