#include "daemon/model/state_directory.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "daemon/base/log.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards `locked_fd` */
static int locked_fd = -1;
static char directory[PATH_MAX];
static atomic_bool remade;

static int make_and_lock(void) {
    int r = directory_make(directory);

    if (r < 0)
        return r;

    int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno("cannot open %s", directory);
    /* Some network file systems cannot lock a directory. That is no reason to refuse them. */
    if (flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        close(fd);
        return fail(EBUSY, "another daemon keeps its state in %s; give this one a directory of its own",
                    directory);
    }
    if (locked_fd >= 0)
        close(locked_fd);
    locked_fd = fd;
    return 0;
}

int state_directory_open(const char *path) {
    snprintf(directory, sizeof(directory), "%s", path);
    return *directory ? make_and_lock() : 0;
}

void state_directory_close(void) {
    /* A thread that has stalled may hold the lock. Then the directory is released when the process ends. */
    if (pthread_mutex_trylock(&lock))
        return;
    if (locked_fd >= 0)
        close(locked_fd);
    locked_fd = -1;
    pthread_mutex_unlock(&lock);
}

const char *state_directory_path(void) {
    return directory;
}

static bool is_still_there(void) {
    struct stat named, held;

    return stat(directory, &named) == 0 && fstat(locked_fd, &held) == 0 && named.st_dev == held.st_dev &&
           named.st_ino == held.st_ino;
}

int state_directory_ensure(void) {
    int r = 0;

    pthread_mutex_lock(&lock);
    if (locked_fd < 0) {
        r = fail(ESHUTDOWN, "cannot save in %s, as the daemon is stopping", directory);
    } else if (!is_still_there() && (r = make_and_lock()) == 0) {
        log_line(LOG_NOTICE, "%s had gone; saving pins and open models' profiles there again", directory);
        remade = true;
    }
    pthread_mutex_unlock(&lock);
    return r;
}

bool state_directory_was_remade(void) {
    return atomic_exchange(&remade, false);
}
