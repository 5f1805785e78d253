#include "client/ctl/launch/child.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"

enum { STATUS_NOT_EXECUTABLE = 126, STATUS_NOT_FOUND = 127 };

static _Noreturn void exec_command(char **command, const sigset_t *mask, pid_t parent, int errors) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    if (getppid() == parent)
        execvp(command[0], command);

    int error = errno;
    _exit(write(errors, &error, sizeof(error)) < 0 ? EXIT_FAILURE : STATUS_NOT_FOUND);
}

int child_start(Child *child, char **command) {
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t blocked, original;
    pid_t parent = getpid();
    int errors[2], error = 0;

    sigemptyset(&blocked);
    for (size_t i = 0; i < N_ELEMENTS(watched); i++)
        sigaddset(&blocked, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &blocked, &original);
    *child = (Child){.signals = signalfd(-1, &blocked, SFD_CLOEXEC), .status = EXIT_FAILURE};
    if (child->signals < 0 || pipe2(errors, O_CLOEXEC) < 0 || (child->pid = fork()) < 0)
        return fail_errno("cannot run %s", command[0]);
    if (child->pid == 0)
        exec_command(command, &original, parent, errors[1]);

    close(errors[1]);
    bool failed = read(errors[0], &error, sizeof(error)) > 0;
    close(errors[0]);
    if (!failed)
        return 0;
    child->status = error == ENOENT ? STATUS_NOT_FOUND : STATUS_NOT_EXECUTABLE;
    return fail(error, "cannot run %s: %s", command[0], strerror(error));
}

bool child_poll(Child *child) {
    struct signalfd_siginfo info;
    int status;

    if (read(child->signals, &info, sizeof(info)) != sizeof(info))
        return false;
    child->is_ending |= info.ssi_signo == SIGTERM;
    /* A terminal's signal has already reached the whole process group. */
    if (info.ssi_signo != SIGCHLD && (info.ssi_code != SI_KERNEL || info.ssi_signo == SIGHUP))
        kill(child->pid, (int)info.ssi_signo);
    /* Every child is reaped, since a daemon that was started from here may also have ended. */
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (pid == child->pid) {
            child->status = WIFSIGNALED(status) ? STATUS_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
            child->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
            return true;
        }
    return false;
}

int child_exit_status(const Child *child) {
    sigset_t interrupt;

    if (child->signal == SIGINT) {
        sigemptyset(&interrupt);
        sigaddset(&interrupt, SIGINT);
        raise(SIGINT);
        sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
    }
    return child->status;
}
