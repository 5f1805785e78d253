#include "client/lib/mirrors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

#define OPEN_TIMEOUT_SECONDS 2

/* Whoever finishes second, the thread or its caller, frees this. */
typedef struct {
    atomic_bool is_left;
    int result;
    char path[PATH_MAX];
} Attempt;

static void leave(Attempt *attempt) {
    if (!atomic_exchange(&attempt->is_left, true))
        return;
    if (attempt->result >= 0)
        close(attempt->result);
    free(attempt);
}

static void *open_copy(void *argument) {
    Attempt *attempt = argument;
    int fd = fd_above_stdio(open(attempt->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));

    attempt->result = fd < 0 ? -errno : fd;
    leave(attempt);
    return NULL;
}

/* A drive that hangs must not keep the model from loading, so another thread opens the file. */
static int open_in_time(const char *path) {
    Attempt *attempt = calloc(1, sizeof(*attempt));
    struct timespec deadline;
    pthread_t thread;

    if (!attempt)
        return -ENOMEM;
    snprintf(attempt->path, sizeof(attempt->path), "%s", path);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += OPEN_TIMEOUT_SECONDS;

    int r = thread_start(&thread, "expertd-mirror", open_copy, attempt);
    if (r == 0 && pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        leave(attempt);
        return -ETIMEDOUT;
    }
    r = r < 0 ? r : attempt->result;
    free(attempt);
    return r;
}

static void note_problem(MirrorSearch *search, const char *path, const char *reason) {
    if (!*search->notice)
        snprintf(search->notice, sizeof(search->notice), MIRROR_NOTICE, path, reason);
}

void mirror_search_init(MirrorSearch *search) {
    *search = (MirrorSearch){calloc(N_MIRROR_LISTS, sizeof(MirrorList))};
    for (MirrorScope scope = 0; search->lists && scope < N_MIRROR_LISTS; scope++)
        if (mirror_list_read(&search->lists[scope], scope) < 0) {
            search->lists[scope].n_mirrors = 0;
            note_problem(search, "list", error_text());
        }
}

void mirror_search_deinit(MirrorSearch *search) {
    for (MirrorScope scope = 0; search->lists && scope < N_MIRROR_LISTS; scope++)
        mirror_list_deinit(&search->lists[scope]);
    free(search->lists);
}

size_t mirror_search_open(MirrorSearch *search, const char *original, int ret[MAX_MIRRORS]) {
    size_t n = 0;

    for (const MirrorList *list = search->lists; list && list < search->lists + N_MIRROR_LISTS; list++)
        for (size_t i = 0; i < list->n_mirrors && n < MAX_MIRRORS && !search->has_stalled; i++) {
            if (strcmp(list->mirrors[i].original, original) != 0)
                continue;

            int fd = open_in_time(list->mirrors[i].copy);
            search->has_stalled = fd == -ETIMEDOUT;
            if (fd < 0)
                note_problem(search, list->mirrors[i].copy,
                             search->has_stalled ? "it does not answer" : strerror(-fd));
            else
                ret[n++] = fd;
        }
    return n;
}
