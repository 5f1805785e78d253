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

/* Enough to make the messages few, and few enough for their arrays to lie on the host's stack. */
#define EXTENTS_PER_MESSAGE 1024

typedef struct {
    Channel *channel;
    MirrorList lists[N_MIRROR_LISTS];
    bool has_stalled; /* One mirror that hangs ends the search, so that the waits do not add up. */
    MirrorNotice *notice;
} CatalogSender;

/* Whoever finishes second, the thread or its caller, frees this. */
typedef struct {
    atomic_bool is_left;
    int result;
    char path[PATH_MAX];
} MirrorOpening;

static void leave(MirrorOpening *opening) {
    if (!atomic_exchange(&opening->is_left, true))
        return;
    if (opening->result >= 0)
        close(opening->result);
    free(opening);
}

static void *open_copy(void *argument) {
    MirrorOpening *opening = argument;
    int fd = fd_above_stdio(open(opening->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));

    opening->result = fd < 0 ? -errno : fd;
    leave(opening);
    return NULL;
}

/* A drive that hangs must not keep the model from loading, so another thread opens the file. It gets as long
 * as a silent daemon does. */
static int open_in_time(const char *path) {
    MirrorOpening *opening = calloc(1, sizeof(*opening));
    struct timespec deadline = timespec_of(clock_ns(CLOCK_REALTIME) + ANSWER_TIMEOUT);
    pthread_t thread;

    if (!opening)
        return -ENOMEM;
    snprintf(opening->path, sizeof(opening->path), "%s", path);

    int r = thread_start(&thread, "expertd-mirror", open_copy, opening);
    if (r == 0 && pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        leave(opening);
        return -ETIMEDOUT;
    }
    r = r < 0 ? r : opening->result;
    free(opening);
    return r;
}

static void note_problem(MirrorNotice *notice, const char *path, const char *reason) {
    if (!*notice->text)
        snprintf(notice->text, sizeof(notice->text), MIRROR_NOTICE, path, reason);
}

/* Inside a user namespace, ids are not those that the daemon sees. Only the first one maps all 2^32 - 1. */
static bool has_hosts_ids(void) {
    char *map = NULL;
    size_t size = 0;
    bool is_whole = file_read_whole("/proc/self/uid_map", KIB, &map, &size) < 0 || strstr(map, "4294967295");

    free(map);
    return is_whole;
}

/* The daemon opens no path, so the client must tell it who can open all of the files. */
static Readers catalog_readers(const expertd_catalog *catalog) {
    Readers readers = ALL_READERS;
    char path[PATH_MAX];

    for (WeightsFile *file = catalog->files; file < catalog->files + catalog->n_files; file++)
        readers_narrow(&readers, fd_path(weights_file_fd(file), path), file->descriptor.device,
                       file->descriptor.inode);
    return has_hosts_ids() ? readers : (Readers){readers.everyone, NO_USER, NO_GROUP};
}

static int send_message(Channel *channel, Wire__CatalogPiece *message) {
    int r = channel_queue(channel, &TO_DAEMON(CATALOG_PIECE, catalog_piece, message)->base);

    return r < 0 ? r : channel_await(channel, now_ns() + ANSWER_TIMEOUT, NULL, NULL);
}

/* Takes `fd`. The daemon sets O_DIRECT on it, so it must be a description of its own. */
static int send_descriptor(Channel *channel, int fd, bool is_mirror) {
    Wire__CatalogPiece message = WIRE__CATALOG_PIECE__INIT;
    int r = channel_attach(channel, fd);

    close(fd);
    message.has_file = true;
    message.is_mirror = is_mirror;
    return r < 0 ? r : send_message(channel, &message);
}

static int send_file_and_mirrors(CatalogSender *sender, WeightsFile *file) {
    int fd = weights_file_fd(file), n_mirrors = 0;

    if (fd < 0 || (fd = fd_reopen_read_only(fd)) < 0)
        return fail(-fd, "cannot pass %s to the daemon: %s", file->name, error_text());

    int r = send_descriptor(sender->channel, fd, false);
    for (const MirrorList *list = sender->lists; list < sender->lists + N_MIRROR_LISTS; list++)
        for (size_t i = 0; r == 0 && i < list->n_mirrors && n_mirrors < MAX_MIRRORS && !sender->has_stalled;
             i++) {
            if (strcmp(list->mirrors[i].original, file->path) != 0)
                continue;
            fd = open_in_time(list->mirrors[i].copy);
            sender->has_stalled = fd == -ETIMEDOUT;
            n_mirrors += fd >= 0;
            if (fd >= 0)
                r = send_descriptor(sender->channel, fd, true);
            else
                note_problem(sender->notice, list->mirrors[i].copy,
                             sender->has_stalled ? "it does not answer" : strerror(-fd));
        }
    return r;
}

static int send_files(Channel *channel, const expertd_catalog *catalog, MirrorNotice *notice) {
    CatalogSender sender = {.channel = channel, .notice = notice};
    int r = 0;

    *notice->text = '\0';
    for (MirrorScope scope = 0; scope < N_MIRROR_LISTS; scope++)
        if (mirror_list_read(&sender.lists[scope], scope) < 0) {
            sender.lists[scope].n_mirrors = 0;
            note_problem(notice, "list", error_text());
        }
    for (size_t i = 0; r == 0 && i < catalog->n_files; i++)
        r = send_file_and_mirrors(&sender, &catalog->files[i]);
    for (MirrorScope scope = 0; scope < N_MIRROR_LISTS; scope++)
        mirror_list_deinit(&sender.lists[scope]);
    return r;
}

static int send_group(Channel *channel, const CatalogGroup *group) {
    Wire__CatalogPiece message = WIRE__CATALOG_PIECE__INIT;
    Wire__Group described = WIRE__GROUP__INIT, *list = &described;

    described.layer = group->layer;
    described.n_experts = group->n_experts;
    described.n_parts = group->n_parts;
    message.n_groups = 1;
    message.groups = &list;
    return send_message(channel, &message);
}

static int send_extents(Channel *channel, const expertd_extent *extents, size_t n) {
    Wire__CatalogPiece message = WIRE__CATALOG_PIECE__INIT;
    uint64_t offsets[EXTENTS_PER_MESSAGE], lengths[EXTENTS_PER_MESSAGE];
    uint32_t files[EXTENTS_PER_MESSAGE];

    for (size_t i = 0; i < n; i++) {
        files[i] = extents[i].file;
        offsets[i] = extents[i].offset;
        lengths[i] = extents[i].length;
    }
    message.n_files = message.n_offsets = message.n_lengths = n;
    message.files = files;
    message.offsets = offsets;
    message.lengths = lengths;
    return send_message(channel, &message);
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
    for (size_t i = 0; r == 0 && i < catalog->n_extents; i += EXTENTS_PER_MESSAGE)
        r = send_extents(channel, catalog->extents + i, MIN(EXTENTS_PER_MESSAGE, catalog->n_extents - i));
    declared.everyone = readers.everyone;
    declared.user = readers.user + 1;
    declared.group = readers.group + 1;
    last.readers = &declared;
    last.last = true;
    last.mapped_bytes = catalog->view.is_left ? 0 : catalog->view.bytes;
    last.passive = (flags & EXPERTD_PASSIVE) != 0;
    last.partial = (flags & EXPERTD_PARTIAL) != 0;
    last.name = (char *)catalog->name;
    return r < 0 ? r : send_message(channel, &last);
}
