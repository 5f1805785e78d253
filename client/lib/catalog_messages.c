#include "client/lib/catalog_messages.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/readers.h"
#include "base/system.h"
#include "client/files/mirror_list.h"
#include "proto/messages.h"

#define OPEN_TIMEOUT_SECONDS 2
#define EXTENTS_PER_PIECE 1024

typedef struct {
    MirrorList *lists;
    bool has_stalled;
    char notice[1024]; /* The first problem, or empty. */
} MirrorSearch;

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

static void mirror_search_init(MirrorSearch *search) {
    *search = (MirrorSearch){calloc(N_MIRROR_LISTS, sizeof(MirrorList))};
    for (MirrorScope scope = 0; search->lists && scope < N_MIRROR_LISTS; scope++)
        if (mirror_list_read(&search->lists[scope], scope) < 0) {
            search->lists[scope].n_mirrors = 0;
            note_problem(search, "list", error_text());
        }
}

static void mirror_search_deinit(MirrorSearch *search) {
    for (MirrorScope scope = 0; search->lists && scope < N_MIRROR_LISTS; scope++)
        mirror_list_deinit(&search->lists[scope]);
    free(search->lists);
}

static size_t mirror_search_open(MirrorSearch *search, const char *original, int ret[MAX_MIRRORS]) {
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

/* Inside a user namespace, ids are not those that the daemon sees. */
static bool has_hosts_ids(void) {
    char *map = NULL;
    size_t size = 0;
    bool is_whole = file_read_whole("/proc/self/uid_map", KIB, &map, &size) < 0 || strstr(map, "4294967295");

    free(map);
    return is_whole;
}

static Readers catalog_readers(const expertd_catalog *catalog) {
    Readers readers = ALL_READERS;
    char path[PATH_MAX];

    for (KeptFile *file = catalog->files; file < catalog->files + catalog->n_files; file++)
        readers_narrow(&readers, fd_path(kept_file_fd(file), path), file->descriptor.device,
                       file->descriptor.inode);
    return has_hosts_ids() ? readers : (Readers){readers.everyone, NO_USER, NO_GROUP};
}

static int send_piece(Channel *channel, Wire__CatalogPiece *piece) {
    int r = channel_queue(channel, &TO_DAEMON(CATALOG_PIECE, catalog_piece, piece)->base);

    return r < 0 ? r : channel_await(channel, now_ns() + ANSWER_TIMEOUT, NULL, NULL);
}

/* Takes `fd`. The daemon sets O_DIRECT on it, so it must be a description of its own. */
static int send_descriptor(Channel *channel, int fd, bool is_mirror) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    int r = channel_attach(channel, fd);

    close(fd);
    piece.has_file = true;
    piece.is_mirror = is_mirror;
    return r < 0 ? r : send_piece(channel, &piece);
}

static int send_file(Channel *channel, KeptFile *file) {
    int fd = kept_file_fd(file), dedicated = fd < 0 ? fd : fd_reopen_read_only(fd);

    if (dedicated < 0)
        return fail(-dedicated, "cannot pass %s to the daemon: %s", file->name, error_text());
    return send_descriptor(channel, dedicated, false);
}

static int send_files(Channel *channel, const expertd_catalog *catalog, MirrorNotice *notice) {
    MirrorSearch search;
    int r = 0;

    mirror_search_init(&search);
    for (KeptFile *file = catalog->files; r == 0 && file < catalog->files + catalog->n_files; file++) {
        int copies[MAX_MIRRORS];

        r = send_file(channel, file);
        for (size_t i = 0, n = r < 0 ? 0 : mirror_search_open(&search, file->path, copies); i < n; i++)
            if (r == 0)
                r = send_descriptor(channel, copies[i], true);
            else
                close(copies[i]);
    }
    strcpy(notice->text, search.notice);
    mirror_search_deinit(&search);
    return r;
}

static int send_group(Channel *channel, const CatalogGroup *group) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    Wire__Group message = WIRE__GROUP__INIT, *list = &message;

    message.layer = group->layer;
    message.n_experts = group->n_experts;
    message.n_parts = group->n_parts;
    piece.n_groups = 1;
    piece.groups = &list;
    return send_piece(channel, &piece);
}

static int send_extents(Channel *channel, const expertd_extent *extents, size_t n) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    uint64_t offsets[EXTENTS_PER_PIECE], lengths[EXTENTS_PER_PIECE];
    uint32_t files[EXTENTS_PER_PIECE];

    for (size_t i = 0; i < n; i++) {
        files[i] = extents[i].file;
        offsets[i] = extents[i].offset;
        lengths[i] = extents[i].length;
    }
    piece.n_files = piece.n_offsets = piece.n_lengths = n;
    piece.files = files;
    piece.offsets = offsets;
    piece.lengths = lengths;
    return send_piece(channel, &piece);
}

int catalog_messages_send(Channel *channel, const expertd_catalog *catalog, unsigned flags,
                          MirrorNotice *notice) {
    Wire__CatalogPiece last = WIRE__CATALOG_PIECE__INIT;
    Wire__Readers declared = WIRE__READERS__INIT;
    int r = send_files(channel, catalog, notice);
    Readers readers = catalog_readers(catalog);

    for (size_t i = 0, n_sent = 0; r == 0 && i < catalog->n_groups; i++)
        if (catalog->groups[i].number == n_sent) {
            r = send_group(channel, &catalog->groups[i]);
            n_sent++;
        }
    for (size_t i = 0; r == 0 && i < catalog->n_extents; i += EXTENTS_PER_PIECE)
        r = send_extents(channel, catalog->extents + i, MIN(EXTENTS_PER_PIECE, catalog->n_extents - i));
    declared.everyone = readers.everyone;
    declared.user = readers.user + 1;
    declared.group = readers.group + 1;
    last.readers = &declared;
    last.last = true;
    last.mapped_bytes = catalog->view.is_left ? 0 : catalog->view.bytes;
    last.passive = (flags & EXPERTD_PASSIVE) != 0;
    last.partial = (flags & EXPERTD_PARTIAL) != 0;
    last.name = (char *)catalog->name;
    return r < 0 ? r : send_piece(channel, &last);
}
