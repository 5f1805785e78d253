#include "client/ctl/launch/child.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "proto/wrapper.h"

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
