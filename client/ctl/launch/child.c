#include "client/ctl/launch/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/kernel_files.h"
#include "client/ctl/launch/installation.h"
#include "proto/wrapper.h"

/* systemd signals a unit's processes one by one. So the wait goes on for as long as the sender or the witness
 * is busy, up to a limit. Waiting too long only delays a signal, while too short a wait repeats it. */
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

/* It watches the signals that are blocked now. If it cannot be started, it sees none. */
static void witness_start(Witness *witness, char **command) {
    char program[PATH_MAX];
    pid_t parent = getpid();
    int ends[2];

    *witness = (Witness){.reports = -1};
    if (installation_find(INSTALLED_WITNESS, program) < 0 || pipe2(ends, O_CLOEXEC) < 0)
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

/* Reads the reports that have come. Call it whenever `reports` is readable. */
static void witness_listen(Witness *witness) {
    while (take_report(witness, 0))
        continue;
}

static bool is_busy(pid_t pid) {
    KernelFile status;
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", (int)pid);

    const char *text = kernel_file_read(folder, "status", &status);
    return strstr(text, "\nState:\tR") || strstr(text, "\nState:\tD");
}

/* Whether the witness got the signal that has just come from `sender`. It waits a little for the answer. */
static bool witness_saw(Witness *witness, int number, pid_t sender) {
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

static void witness_stop(Witness *witness) {
    /* If it has ended, it may have been reaped, and its id may be another's. */
    witness_listen(witness);
    if (witness->reports < 0)
        return;
    close(witness->reports);
    witness->reports = -1;
    if (witness->pid > 0 && kill(witness->pid, SIGKILL) == 0)
        waitpid(witness->pid, NULL, 0);
}

enum { STATUS_NOT_EXECUTABLE = 126, STATUS_NOT_FOUND = 127 };

static _Noreturn void exec_command(const char *program, char **command, const sigset_t *mask, pid_t parent,
                                   int errors) {
    const char *libraries = getenv(HELD_LIBRARY_PATH);

    if (libraries)
        setenv("LD_LIBRARY_PATH", libraries, true);
    unsetenv(HELD_LIBRARY_PATH);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    if (getppid() == parent)
        execvp(program, command);

    int error = errno;
    _exit(write(errors, &error, sizeof(error)) < 0 ? EXIT_FAILURE : STATUS_NOT_FOUND);
}

int child_watch(const Child *child, int fd) {
    return epoll_ctl(child->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN});
}

int child_start(Child *child, const char *program, char **command) {
    static const int watched[] = {SIGABRT, SIGALRM, SIGCHLD, SIGHUP, SIGINT,
                                  SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t blocked, original;
    pid_t parent = getpid();
    int errors[2], error = 0;

    sigemptyset(&blocked);
    for (size_t i = 0; i < N_ELEMENTS(watched); i++)
        sigaddset(&blocked, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &blocked, &original);
    *child = (Child){.signals = signalfd(-1, &blocked, SFD_CLOEXEC | SFD_NONBLOCK),
                     .events = epoll_create1(EPOLL_CLOEXEC),
                     .status = EXIT_FAILURE};
    if (child_watch(child, child->signals) < 0 || pipe2(errors, O_CLOEXEC) < 0 || (child->pid = fork()) < 0)
        return fail_errno("cannot run %s", program);
    if (child->pid == 0)
        exec_command(program, command, &original, parent, errors[1]);

    /* The command dies with this process, so a closed pipe must not end it. */
    signal(SIGPIPE, SIG_IGN);
    close(errors[1]);
    bool failed = read(errors[0], &error, sizeof(error)) > 0;
    close(errors[0]);
    if (!failed) {
        /* The witness comes second, so that it sees no signal that the command has missed. */
        witness_start(&child->witness, command);
        child_watch(child, child->witness.reports);
        return 0;
    }
    child->status = error == ENOENT ? STATUS_NOT_FOUND : STATUS_NOT_EXECUTABLE;
    return fail(error, "cannot run %s: %s", program, strerror(error));
}

/* A terminal signals its whole foreground group, except that a hangup may go to the session's leader alone.
 */
static bool command_has_had(Child *child, const struct signalfd_siginfo *info) {
    if (info->ssi_code == SI_KERNEL && (info->ssi_signo == SIGINT || info->ssi_signo == SIGQUIT))
        return true;
    return getpgid(child->pid) == getpgrp() &&
           witness_saw(&child->witness, (int)info->ssi_signo, (pid_t)info->ssi_pid);
}

bool child_poll(Child *child) {
    struct signalfd_siginfo info;
    int status;

    witness_listen(&child->witness);
    if (read(child->signals, &info, sizeof(info)) != sizeof(info))
        return false;
    child->is_ending |= info.ssi_signo == SIGTERM;
    if (info.ssi_signo != SIGCHLD && !command_has_had(child, &info))
        kill(child->pid, (int)info.ssi_signo);
    /* Every child is reaped, since a daemon that was started from here may also have ended. */
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (pid == child->pid) {
            child->status = WIFSIGNALED(status) ? STATUS_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
            child->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
            witness_stop(&child->witness);
            return true;
        }
    return false;
}

int child_exit_status(const Child *child) {
    sigset_t fatal;

    if (child->signal) {
        /* The command's core is the one that is wanted. */
        prctl(PR_SET_DUMPABLE, 0);
        fflush(NULL);
        signal(child->signal, SIG_DFL);
        sigemptyset(&fatal);
        sigaddset(&fatal, child->signal);
        raise(child->signal);
        sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    }
    return child->status;
}
