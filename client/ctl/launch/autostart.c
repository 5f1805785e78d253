#include "client/ctl/launch/autostart.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/kernel_files.h"
#include "base/macros.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/output/console.h"
#include "proto/address.h"

/* Gives an automatic daemon a systemd scope of its own. When the kernel kills a process for lack of memory,
 * systemd may end all others in its unit, and the daemon would otherwise share a terminal's or a server's. */
#define SCOPE_WORDS 8
#define SYSTEMD_RUN "/usr/bin/systemd-run"

typedef struct {
    char slice[272];
} Scope;

/* systemd gives every unit a limit on its tasks, so that one does not show that the user wants one. */
static bool has_limit(const char *cgroup) {
    static const char *const files[] = {"memory.max",  "memory.high", "memory.swap.max", "cpu.max",
                                        "cpuset.cpus", "cpuset.mems", "io.max"};
    char folder[sizeof(KernelFile) + 16];
    KernelFile contents;

    snprintf(folder, sizeof(folder), "/sys/fs/cgroup%s", cgroup);
    for (size_t i = 0; i < N_ELEMENTS(files); i++) {
        const char *text = kernel_file_read(folder, files[i], &contents);

        if (text[strspn(text, "\n")] && !text_starts_with(text, "max"))
            return true;
    }
    return false;
}

/* The new scope goes into this process's slice, so it leaves only the cgroups below that. A login session
 * lies beside the user's systemd, in the slice that holds both. */
static bool find_slice(char *cgroup, Scope *scope) {
    char manager[32], own[32];

    snprintf(own, sizeof(own), "/user-%u.slice/", (unsigned)geteuid());
    snprintf(manager, sizeof(manager), "/user@%u.service/", (unsigned)geteuid());
    if (!strstr(cgroup, own))
        return false;
    for (; !text_ends_with(cgroup, ".slice"); *strrchr(cgroup, '/') = '\0')
        if (has_limit(cgroup))
            return false;
    snprintf(scope->slice, sizeof(scope->slice), "--slice=%s",
             strstr(cgroup, manager) ? path_last_component(cgroup) : "app.slice");
    return true;
}

/* Fills in the words that go before the daemon's command, and returns their number. They point into `scope`.
 * There are none without a user's systemd, or if the daemon would escape a limit that this process is under.
 */
static size_t scope_prefix(Scope *scope, char *words[SCOPE_WORDS]) {
    char *prefix[SCOPE_WORDS] = {SYSTEMD_RUN,
                                 "--user",
                                 "--scope",
                                 "--quiet",
                                 "--collect",
                                 scope->slice,
                                 "--description=Automatic expertd",
                                 "--property=MemorySwapMax=0"};
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    KernelFile contents;
    char path[PATH_MAX], *cgroups = (char *)kernel_file_read("/proc/self", "cgroup", &contents);

    snprintf(path, sizeof(path), "%s/systemd/private", runtime ? runtime : "");
    if (!runtime || access(path, W_OK) < 0 || access(SYSTEMD_RUN, X_OK) < 0)
        return 0;
    /* systemd learns of such kills only under cgroup v2, whose line is then the only one. */
    if (!text_starts_with(cgroups, "0::/") || !find_slice(text_next_line(&cgroups) + strlen("0::"), scope))
        return 0;
    memcpy(words, prefix, sizeof(prefix));
    return SCOPE_WORDS;
}

/* It leaves time for all the starts and pauses below. A command looks for the socket often, since it
 * cannot begin until then. */
#define START_TIMEOUT (10 * SECOND)
#define POLL_MICROSECONDS 2000
/* A start can fail because another daemon is just starting or exiting, so it is tried again after this. */
#define RACE_PAUSE (100 * MILLISECOND)
#define MOST_STARTS 5
/* An exiting daemon holds the state directory until it has saved its files. */
#define STATE_LOCK_TIMEOUT (2 * SECOND)
/* Nothing else trims the log, so a start empties one that is larger. */
#define LARGEST_LOG MIB

typedef struct {
    const char *socket;
    char arena[24];        /* empty to leave it to the configuration */
    char config[PATH_MAX]; /* empty if the user has none */
    char state[PATH_MAX];  /* empty if the user has no state directory */
    bool state_is_taken;   /* by another daemon, so this one must run without it */
    int log;
    pid_t pid; /* 0 unless it is running */
} Autostart;

static int open_log(Autostart *autostart) {
    char path[sizeof(SocketPath) + sizeof(".log")];
    struct sockaddr_un address;
    int r = address_fill(autostart->socket, &address);

    if (r == 0)
        r = address_make_directory(autostart->socket);
    if (r < 0)
        return r;
    snprintf(path, sizeof(path), "%s.log", autostart->socket);
    autostart->log = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (autostart->log < 0 ||
        (lseek(autostart->log, 0, SEEK_END) > (off_t)LARGEST_LOG && ftruncate(autostart->log, 0) < 0))
        return fail_errno("cannot start a daemon at %s", autostart->socket);
    return 0;
}

/* The user's systemd unit has the same two. Without a state directory, the daemon stores no pins or profiles.
 */
static void find_users_files(Autostart *autostart) {
    if (!path_of_user("XDG_STATE_HOME", ".local/state", "expertd", autostart->state) ||
        directory_make(autostart->state) < 0)
        *autostart->state = '\0';
    if (!path_of_user("XDG_CONFIG_HOME", ".config", "expertd/expertd.conf", autostart->config) ||
        access(autostart->config, F_OK) < 0)
        *autostart->config = '\0';
}

/* A daemon holds flock() on its state directory, so that two never overwrite each other's pins. */
static bool is_locked(const char *directory) {
    int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool locked = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK;

    if (fd >= 0)
        close(fd);
    return locked;
}

static int spawn(Autostart *autostart, bool wants_scope) {
    char program[PATH_MAX];
    char *options[][2] = {{"--socket", (char *)autostart->socket},
                          {"--arena", autostart->arena},
                          {"--config", autostart->config},
                          {"--state-dir", autostart->state_is_taken ? "" : autostart->state}};
    char *argv[SCOPE_WORDS + 2 * N_ELEMENTS(options) + 3] = {0}, **word = argv;
    Scope scope;
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    int r = installation_find(INSTALLED_DAEMON, program);

    if (r < 0)
        return r;
    if (wants_scope)
        word += scope_prefix(&scope, word);
    *word++ = program;
    *word++ = "--automatic";
    for (size_t i = 0; i < N_ELEMENTS(options); i++)
        if (*options[i][1]) {
            *word++ = options[i][0];
            *word++ = options[i][1];
        }
    /* The daemon must not hold the caller's pipes open or get the terminal's signals. */
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, autostart->log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    posix_spawn_file_actions_addchdir_np(&files, "/");
    posix_spawnattr_init(&attributes);
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    r = posix_spawn(&autostart->pid, *argv, &files, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return r ? fail(r, "cannot start %s: %s", program, strerror(r)) : 0;
}

static int fail_with_last_log_line(const Autostart *autostart) {
    char tail[512];
    off_t size = lseek(autostart->log, 0, SEEK_END);
    ssize_t n = pread(autostart->log, tail, sizeof(tail) - 1, MAX(size - (off_t)sizeof(tail) + 1, 0));

    tail[MAX(n - 1, 0)] = '\0';

    const char *line = strrchr(tail, '\n') ? strrchr(tail, '\n') + 1 : tail;
    if (text_starts_with(line, "expertd: "))
        line += strlen("expertd: ");
    return fail(EIO, "cannot start a daemon: %s", *line ? line : "it exited without a word");
}

static bool no_daemon_listens(int result) {
    return address_is_vacant(result) || result == -ECONNRESET;
}

static int start_and_connect(Autostart *autostart, Remote *remote) {
    uint64_t began = now_ns(), start_at = 0;
    int n_starts = 0;

    for (;;) {
        if (autostart->pid && waitpid(autostart->pid, NULL, WNOHANG) != 0) {
            autostart->pid = 0;
            start_at = now_ns() + RACE_PAUSE;
        }

        int r = remote_open_first(remote);
        if (!no_daemon_listens(r) || now_ns() > began + START_TIMEOUT)
            return r;
        remote_close(remote);
        if (!autostart->pid && now_ns() >= start_at) {
            /* The lock is probed only after a failed start, since a probe can make a starting daemon fail. */
            autostart->state_is_taken = n_starts && is_locked(autostart->state);
            if (autostart->state_is_taken && now_ns() < began + STATE_LOCK_TIMEOUT)
                start_at = now_ns() + RACE_PAUSE;
        }
        if (!autostart->pid && now_ns() >= start_at) {
            /* The last starts do without a scope, in case the user's systemd is what fails. */
            r = n_starts++ < MOST_STARTS ? spawn(autostart, n_starts <= MOST_STARTS - 2)
                                         : fail_with_last_log_line(autostart);
            if (r < 0)
                return r;
        }
        usleep(POLL_MICROSECONDS);
    }
}

/* A relative path would break, because the daemon and the command may both change directory. */
static int make_socket_absolute(void) {
    const char *path = address_from_environment();
    char absolute[PATH_MAX];
    int r = path ? path_make_absolute(path, absolute) : 0;

    return r == 0 && path && setenv("EXPERTD_SOCKET", absolute, true) < 0 ? fail_no_memory() : r;
}

/* Otherwise this user would keep a second arena beside the shared one, and never know. */
static void tell_if_kept_out(void) {
    static bool has_told;

    if (has_told || address_from_environment() || access(SYSTEM_SOCKET, W_OK) == 0 || errno != EACCES)
        return;
    has_told = true;
    say("you may not use the shared daemon, so you get one of your own; to share its arena, run "
        "`sudo usermod -aG expertd $USER` and log in again");
}

int autostart_or_connect(Remote *remote, uint64_t arena_limit, bool *ret_started) {
    SocketPath own = address_of_user_daemon();
    Autostart autostart = {.log = -1};

    channel_init(&remote->channel, -1);
    *ret_started = false;

    int r = make_socket_absolute();
    if (r < 0 || !no_daemon_listens(r = remote_open_first(remote)))
        return r;
    remote_close(remote);
    autostart.socket = address_from_environment() ? address_from_environment() : own.text;
    if (arena_limit)
        snprintf(autostart.arena, sizeof(autostart.arena), arena_limit == ARENA_AUTO ? "auto" : "%" PRIu64,
                 arena_limit);
    find_users_files(&autostart);
    r = open_log(&autostart);
    if (r == 0)
        r = start_and_connect(&autostart, remote);
    if (autostart.log >= 0)
        close(autostart.log);
    *ret_started = r == 0 && autostart.pid && remote->pid == autostart.pid;
    if (*ret_started)
        tell_if_kept_out();
    if (*ret_started && autostart.state_is_taken)
        say("another daemon is using %s, so the one started at %s keeps no pins or profiles", autostart.state,
            autostart.socket);
    return r;
}
