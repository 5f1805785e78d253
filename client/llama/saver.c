#include "client/llama/saver.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/kernel_files.h"
#include "base/system.h"
#include "client/llama/notice.h"
#include "proto/saver.h"

/* The server binds its socket before it opens much else. */
#define SEARCHED_DESCRIPTORS 256
/* By then the calls are in the server's queue, even if they have not been answered. */
#define LONGEST_WAIT_MILLISECONDS 1000
/* A saver that hangs must not use up the 90 s that systemd gives a service to stop. */
#define LONGEST_STOP_SECONDS 60

static const int stop_signals[] = {SIGINT, SIGTERM};

static struct {
    bool is_running;
    int socket, activity, restored;
    uint64_t started_at;
    bool was_listening[SEARCHED_DESCRIPTORS]; /* before main(), and so for someone else */

    pthread_mutex_t lock;
    int n_contexts;
    uint64_t *identities;
    size_t n_identities, capacity;
    SaverMessage news;

    atomic_bool defers_signals, is_stopping;
    void (*stop)(int signal); /* the server's own handler */
    atomic_int stop_signal;
    sem_t stops; /* how often that handler is still to be called */
    timer_t timer;
} saver = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_listening(int fd) {
    int listens = 0;

    return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(listens)}) == 0 && listens;
}

/* The saver ends when the server does, and no sooner, so it takes no signals. */
static int spawn(char **argv, int socket, int input) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t all;
    int passed[] = {socket, saver.activity, saver.restored};

    sigfillset(&all);
    sigdelset(&all, SIGTSTP);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&files);
    if (input >= 0) {
        posix_spawn_file_actions_adddup2(&files, input, STDOUT_FILENO);
    } else {
        posix_spawn_file_actions_addclose(&files, STDIN_FILENO);
        posix_spawn_file_actions_addclose(&files, STDOUT_FILENO);
    }
    /* A descriptor must not be overwritten before it has been passed on. */
    for (size_t i = 0; i < N_ELEMENTS(passed); i++) {
        passed[i] = fcntl(passed[i], F_DUPFD_CLOEXEC, N_SAVER_DESCRIPTORS);
        posix_spawn_file_actions_adddup2(&files, passed[i], SAVER_SOCKET + (int)i);
    }
    posix_spawn_file_actions_addclosefrom_np(&files, N_SAVER_DESCRIPTORS);

    char *name = *argv;
    *argv = notice_run_stats()->saver;

    int r = posix_spawn(&(pid_t){0}, *argv, &files, &attributes, argv, environ);
    *argv = name;
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    for (size_t i = 0; i < N_ELEMENTS(passed); i++)
        close(passed[i]);
    return r;
}

const char *saver_start(char **argv) {
    static char folder[PATH_MAX];
    int ends[2] = {-1, -1}, input[2] = {-1, -1};

    saver.started_at = now_ns();
    for (int fd = 0; fd < SEARCHED_DESCRIPTORS; fd++)
        saver.was_listening[fd] = is_listening(fd);

    /* In router mode, llama-server stops its servers with a line on their standard input. */
    bool is_ready = (saver.activity = fd_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) >= 0 &&
                    (saver.restored = fd_above_stdio(eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK))) >= 0 &&
                    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0 &&
                    (saver.socket = fd_above_stdio(ends[0])) >= 0 &&
                    (!getenv("LLAMA_SERVER_ROUTER_PORT") || pipe2(input, O_CLOEXEC) == 0);
    int error = is_ready ? spawn(argv, ends[1], input[1]) : errno;

    if (error)
        notice_trouble("prompts are not kept: cannot start %s: %s", notice_run_stats()->saver,
                       strerror(error));
    close(ends[1]);
    close(input[1]);
    saver.is_running = !error && recv(saver.socket, folder, sizeof(folder) - 1, 0) > 0;
    if (saver.is_running && input[0] >= 0)
        dup2(input[0], STDIN_FILENO);
    close(input[0]);
    return saver.is_running ? folder : NULL;
}

/* Returns whether it is new. A device's number may differ after a reboot, so that is left out. */
static bool add_identity(const struct stat *file, uint64_t mount) {
    uint64_t fields[] = {mount,
                         file->st_ino,
                         (uint64_t)file->st_size,
                         (uint64_t)file->st_mtim.tv_sec,
                         (uint64_t)file->st_mtim.tv_nsec,
                         (uint64_t)file->st_ctim.tv_sec,
                         (uint64_t)file->st_ctim.tv_nsec};
    uint64_t identity = XXH64(fields, sizeof(fields), 0);

    for (size_t i = 0; i < saver.n_identities; i++)
        if (saver.identities[i] == identity)
            return false;
    if (RESERVE(saver.identities, saver.capacity, saver.n_identities + 1))
        saver.identities[saver.n_identities++] = identity;
    saver.news.files = XXH64(&identity, sizeof(identity), saver.news.files);
    return true;
}

/* An image, such as a squashfs, keeps whole seconds, and two of them can give different files the same
 * numbers and times. Such a file is the same only while it stays mounted, and an older kernel cannot tell
 * even that. */
static uint64_t identify_mount(int fd) {
    struct statx file;
    KernelFile boot;
    bool is_known = statx(fd, "", AT_EMPTY_PATH, STATX_MNT_ID_UNIQUE, &file) == 0 &&
                    (file.stx_mask & STATX_MNT_ID_UNIQUE);
    const char *id = kernel_file_read("", "proc/sys/kernel/random/boot_id", &boot);

    return XXH64(id, strlen(id), is_known && *id ? file.stx_mnt_id : saver.started_at);
}

static int add_program(struct dl_phdr_info *object, size_t size, void *unused) {
    const char *path = *object->dlpi_name ? object->dlpi_name : "/proc/self/exe";
    struct stat file;

    if ((!*object->dlpi_name || strstr(path, "/libllama") || strstr(path, "/libggml") ||
         strstr(path, "/libmtmd")) &&
        stat(path, &file) == 0)
        add_identity(&file, 0);
    return 0;
}

static void tell(bool has_empty_slots) {
    SaverMessage *news = &saver.news;

    for (int fd = 0; fd < SEARCHED_DESCRIPTORS && !news->address.ss_family; fd++)
        if (!saver.was_listening[fd] && is_listening(fd))
            getsockname(fd, (struct sockaddr *)&news->address, &(socklen_t){sizeof(news->address)});
    news->has_empty_slots = has_empty_slots;
    if (news->address.ss_family &&
        TEMP_FAILURE_RETRY(send(saver.socket, news, sizeof(*news), MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(recv(saver.socket, &(char){0}, 1, 0));
}

void saver_note_file(int fd) {
    struct stat file;

    if (!saver.is_running || fstat(fd, &file) < 0)
        return;
    pthread_mutex_lock(&saver.lock);
    /* The backends have been loaded by the time that the model is opened. */
    if (!*saver.news.model) {
        fd_path(fd, saver.news.model);
        dl_iterate_phdr(add_program, NULL);
    }
    if (add_identity(&file, file.st_ctim.tv_nsec ? 0 : identify_mount(fd)) && saver.n_contexts)
        tell(false);
    pthread_mutex_unlock(&saver.lock);
}

/* A server that has no context is starting or asleep. */
void saver_note_context(int change) {
    if (!saver.is_running)
        return;
    pthread_mutex_lock(&saver.lock);
    if (!saver.n_contexts && change > 0)
        tell(true);
    saver.n_contexts += change;
    pthread_mutex_unlock(&saver.lock);
}

/* The server's handler locks its queue, and would hang if it interrupted a thread that holds that lock. The
 * saver's signal often finds the queue busy, so the handler runs on a thread of its own. */
static void *call_server_handler(void *unused) {
    while (TEMP_FAILURE_RETRY(sem_wait(&saver.stops)) == 0)
        saver.stop(saver.stop_signal);
    return NULL;
}

/* The first signal goes to the saver, which sends it back. The timer does so if the saver does not. */
static void defer_signal(int number) {
    int saved_errno = errno;
    bool is_deferred = !atomic_exchange(&saver.is_stopping, true) &&
                       send(saver.socket, &number, sizeof(number), MSG_NOSIGNAL | MSG_DONTWAIT) > 0;

    timer_settime(saver.timer, 0,
                  &(struct itimerspec){.it_value.tv_sec = is_deferred ? LONGEST_STOP_SECONDS : 0}, NULL);
    saver.stop_signal = number;
    if (!is_deferred)
        sem_post(&saver.stops);
    errno = saved_errno;
}

/* The server sets its handler once it is ready, which is before it has anything to save. */
static void defer_signals(void) {
    struct sigevent expiry = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    struct sigaction action;
    pthread_t thread;

    if (sigaction(SIGTERM, NULL, &action) < 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || (action.sa_flags & SA_SIGINFO) ||
        atomic_exchange(&saver.defers_signals, true) ||
        timer_create(CLOCK_MONOTONIC, &expiry, &saver.timer) < 0 || sem_init(&saver.stops, 0, 0) < 0 ||
        thread_start(&thread, "expertd-stop", call_server_handler, NULL) < 0)
        return;
    saver.stop = action.sa_handler;
    action.sa_handler = defer_signal;
    /* The server goes on working meanwhile. */
    action.sa_flags |= SA_RESTART;
    for (size_t i = 0; i < N_ELEMENTS(stop_signals); i++)
        sigaction(stop_signals[i], &action, NULL);
}

void saver_note_batch(void) {
    if (!saver.is_running)
        return;
    if (!saver.defers_signals)
        defer_signals();
    eventfd_write(saver.activity, 1);
}

/* The main thread is the one that loads the model and restores the slots. */
void saver_await_slots(void) {
    if (saver.is_running && gettid() != getpid() &&
        poll(&(struct pollfd){saver.restored, POLLIN}, 1, LONGEST_WAIT_MILLISECONDS) == 0)
        eventfd_write(saver.restored, 1);
}
