#include "client/ctl/launch/witness.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/ctl/launch/installation.h"

/* systemd signals a unit's processes one by one. So the wait goes on for as long as the sender or the witness
 * is busy, up to a limit. */
#define SHORTEST_WAIT (50 * MILLISECOND)
#define LONGEST_WAIT SECOND
#define POLL_MILLISECONDS 5

static _Noreturn void become_witness(const char *program, char **command, pid_t parent, int reports) {
    size_t n = 0;

    while (command[n])
        n++;

    char **argv = calloc(n + 2, sizeof(*argv));
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (argv && getppid() == parent && dup2(reports, STDOUT_FILENO) >= 0) {
        argv[0] = "signal-witness";
        memcpy(argv + 1, command, n * sizeof(*argv));
        close(STDIN_FILENO);
        closefrom(STDERR_FILENO);
        execve(program, argv, (char *[]){NULL});
    }
    _exit(EXIT_FAILURE);
}

void witness_start(Witness *witness, char **command) {
    char program[PATH_MAX];
    pid_t parent = getpid();
    int ends[2];

    *witness = (Witness){.reports = -1};
    if (installation_witness(program) < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return;
    witness->pid = fork();
    if (witness->pid == 0)
        become_witness(program, command, parent, ends[1]);
    close(ends[1]);
    witness->reports = ends[0];
}

/* Returns false if no report came in time. */
static bool take_report(Witness *witness, int timeout_ms) {
    struct pollfd source = {witness->reports, POLLIN};
    int number;

    if (witness->reports < 0 || poll(&source, 1, timeout_ms) <= 0)
        return false;
    if (read(witness->reports, &number, sizeof(number)) != sizeof(number)) {
        close(witness->reports);
        witness->reports = -1;
        return false;
    }
    if (number > 0 && number < NSIG)
        witness->seen_at[number] = now_ns();
    return true;
}

void witness_listen(Witness *witness) {
    while (take_report(witness, 0))
        continue;
}

static bool is_busy(pid_t pid) {
    char path[32], status[512] = "";

    snprintf(path, sizeof(path), "/proc/%d/stat", (int)pid);

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    const char *name_end = fd >= 0 && read(fd, status, sizeof(status) - 1) > 0 ? strrchr(status, ')') : NULL;
    if (fd >= 0)
        close(fd);
    return name_end && (strncmp(name_end, ") R", 3) == 0 || strncmp(name_end, ") D", 3) == 0);
}

bool witness_saw(Witness *witness, int number, pid_t sender) {
    uint64_t began = now_ns();

    /* An old report is of a signal that expertctl did not get. */
    if (witness->seen_at[number] + LONGEST_WAIT < began)
        witness->seen_at[number] = 0;
    for (bool may_come = true; may_come && !witness->seen_at[number] && witness->reports >= 0;) {
        uint64_t waited = now_ns() - began;

        may_come =
            waited < SHORTEST_WAIT || (waited < LONGEST_WAIT && (is_busy(sender) || is_busy(witness->pid)));
        take_report(witness, may_come ? POLL_MILLISECONDS : 0);
    }

    bool saw = witness->seen_at[number];
    witness->seen_at[number] = 0;
    return saw;
}

void witness_stop(Witness *witness) {
    /* If it has ended, it may have been reaped, and its id may be another's. */
    witness_listen(witness);
    if (witness->reports < 0)
        return;
    close(witness->reports);
    witness->reports = -1;
    if (witness->pid > 0 && kill(witness->pid, SIGKILL) == 0)
        waitpid(witness->pid, NULL, 0);
}
