#include "client/lib/link.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "proto/directory.h"
#include "proto/exchange.h"

#define RETRY_INTERVAL (250 * MILLISECOND)
#define CATALOG_PATIENCE (10 * SECOND)
#define EXTENTS_PER_PIECE 1024

/* Counted rather than asked for with getpid(), which would be a system call on the hit path. */
static atomic_uint process_forks;

static void count_fork(void) {
    process_forks++;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

static int degrade(Link *link, LinkState state, int result) {
    link->state = state;
    link->error = -result;
    text_copy_plain(link->cause, sizeof(link->cause), error_text());
    return result;
}

int link_failure(const Link *link) {
    return fail(link->error, "%s", link->cause);
}

static void drop(Link *link) {
    views_close(&link->views, link->forks != process_forks);
    channel_deinit(&link->channel);
    link->bytes_read_before += link->bytes_read;
    link->bytes_read = 0;
    link->state = LINK_DOWN;
}

/* A child must not speak on its parent's connection. */
static void leave_if_forked(Link *link) {
    if (link->state != LINK_DOWN && link->forks != process_forks) {
        drop(link);
        link->retry_at = 0;
    }
}

int link_init(Link *link, const char *socket_path, bool passive) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_forks);
    *link = (Link){.socket_path = socket_path ? strdup(socket_path) : NULL, .passive = passive};
    channel_init(&link->channel, -1);
    return socket_path && !link->socket_path ? fail_no_memory() : 0;
}

void link_deinit(Link *link) {
    drop(link);
    free(link->socket_path);
}

static void start_connection(Link *link) {
    int r = exchange_begin(&link->channel, link->socket_path, false);

    link->serial++;
    link->forks = process_forks;
    link->retry_at = now_ns() + RETRY_INTERVAL;
    link->state = LINK_GREETING;
    if (r < 0)
        degrade(link, LINK_BROKEN, r);
}

static void finish_greeting(Link *link, uint64_t deadline) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&link->channel, deadline, WIRE__TO_CLIENT__BODY_WELCOME, &answer);

    if (r < 0) {
        degrade(link, r == -ETIMEDOUT ? LINK_GREETING : LINK_BROKEN, r);
        return;
    }
    link->arena_uncommitted =
        answer->welcome->budget_bytes - MIN(answer->welcome->budget_bytes, answer->welcome->committed_bytes);
    r = channel_take_fd(&link->channel);
    if (r >= 0)
        r = views_open(&link->views, link->channel.fd, r, answer->welcome->arena_bytes);
    wire__to_client__free_unpacked(answer, NULL);
    link->state = LINK_UP;
    if (r < 0)
        degrade(link, LINK_BROKEN, r);
}

static int receive_ready(Link *link, uint64_t deadline) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&link->channel, deadline, WIRE__TO_CLIENT__BODY_READY, &answer);

    if (r < 0)
        return degrade(link, r == -ETIMEDOUT ? LINK_STALLED : LINK_BROKEN, r);
    link->state = LINK_UP;
    link->bytes_read = answer->ready->bytes_read;
    if (answer->ready->code)
        r = exchange_failure(answer->ready->code, answer->ready->cause);
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

void link_maintain(Link *link, uint64_t patience) {
    leave_if_forked(link);
    if (link->views.hung_up && link->state != LINK_BROKEN)
        degrade(link, LINK_BROKEN, fail(ECONNRESET, "the daemon has gone"));
    if (link->state == LINK_BROKEN)
        drop(link);
    if (link->state == LINK_DOWN && now_ns() >= link->retry_at) {
        start_connection(link);
        /* A daemon that is back answers at once; reading privately meanwhile would cost more. */
        patience = MAX(patience, 20 * MILLISECOND);
    }
    if (link->state == LINK_GREETING)
        finish_greeting(link, now_ns() + patience);
    else if (link->state == LINK_STALLED)
        receive_ready(link, 0);
}

void link_queue(Link *link, const Wire__ToDaemon *message) {
    int r = link->state == LINK_UP || link->state == LINK_STALLED
                ? channel_queue(&link->channel, &message->base)
                : 0;

    if (r < 0)
        degrade(link, LINK_BROKEN, r);
}

void link_flush(Link *link) {
    bool may_speak = (link->state == LINK_UP || link->state == LINK_STALLED) && link->forks == process_forks;
    int r = may_speak ? channel_flush(&link->channel) : 0;

    if (r < 0 && r != -EAGAIN)
        degrade(link, LINK_BROKEN, r);
}

int link_await_ready(Link *link) {
    return link->state == LINK_UP ? receive_ready(link, now_ns() + LINK_PATIENCE) : link_failure(link);
}

static int send_piece(Link *link, Wire__CatalogPiece *piece) {
    int r = channel_queue(&link->channel, &TO_DAEMON(CATALOG_PIECE, catalog_piece, piece)->base);

    return r < 0 ? r : channel_await(&link->channel, now_ns() + LINK_PATIENCE, NULL, NULL);
}

/* The daemon sets O_DIRECT on what it gets, so it gets a description of its own. */
static int send_file(Link *link, int fd) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    int dedicated = fd_reopen_read_only(fd);

    if (dedicated < 0)
        return dedicated;

    int r = channel_attach(&link->channel, dedicated);
    close(dedicated);
    piece.has_file = true;
    return r < 0 ? r : send_piece(link, &piece);
}

static int send_group(Link *link, const CatalogGroup *group) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    Wire__Group message = WIRE__GROUP__INIT, *list = &message;

    message.layer = group->layer;
    message.n_experts = group->n_experts;
    message.n_parts = group->n_parts;
    piece.n_groups = 1;
    piece.groups = &list;
    return send_piece(link, &piece);
}

static int send_extents(Link *link, const expertd_extent *extents, size_t n) {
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
    return send_piece(link, &piece);
}

static int send_catalog(Link *link, const expertd_catalog *catalog) {
    Wire__CatalogPiece last = WIRE__CATALOG_PIECE__INIT;
    int r = 0;

    for (size_t i = 0; r == 0 && i < catalog->n_files; i++)
        r = send_file(link, catalog->files[i].fd);
    for (size_t i = 0; r == 0 && i < catalog->n_groups; i++)
        r = send_group(link, &catalog->groups[i]);
    for (size_t i = 0; r == 0 && i < catalog->n_extents; i += EXTENTS_PER_PIECE)
        r = send_extents(link, catalog->extents + i, MIN(EXTENTS_PER_PIECE, catalog->n_extents - i));
    last.last = true;
    last.passive = link->passive;
    last.name = (char *)catalog->name;
    return r < 0 ? r : send_piece(link, &last);
}

int link_register(Link *link, const expertd_catalog *catalog, Registration *registration) {
    Wire__ToClient *answer = NULL;
    int r = send_catalog(link, catalog);

    if (r < 0)
        return degrade(link, LINK_BROKEN, r);
    r = exchange_receive(&link->channel, now_ns() + CATALOG_PATIENCE, WIRE__TO_CLIENT__BODY_MODEL_OPENED,
                         &answer);
    if (r == -ETIMEDOUT || r == -ECONNRESET || r == -EPROTO)
        return degrade(link, LINK_BROKEN, r);
    if (r < 0)
        return fail(-r, "the daemon refused %s: %s", catalog->name, error_text());

    registration->handle = answer->model_opened->handle;
    registration->id = answer->model_opened->model;
    wire__to_client__free_unpacked(answer, NULL);
    r = channel_take_fd(&link->channel);
    if (r >= 0)
        r = views_add(&link->views, &registration->directory, r, catalog->n_extents * sizeof(DirectoryEntry));
    return r < 0 ? degrade(link, LINK_BROKEN, r) : 0;
}

void link_unregister(Link *link, Registration *registration, bool idle) {
    Wire__CloseModel message = WIRE__CLOSE_MODEL__INIT;
    Wire__Progress progress = WIRE__PROGRESS__INIT;

    leave_if_forked(link);
    if (!registration->directory.bytes)
        return;
    views_remove(&link->views, &registration->directory);
    /* Only a Ready tells how much was read, and reads that were never waited for have had none. */
    progress.wait = true;
    if (idle && link->state == LINK_UP) {
        link_queue(link, TO_DAEMON(PROGRESS, progress, &progress));
        link_await_ready(link);
    }
    message.handle = registration->handle;
    link_queue(link, TO_DAEMON(CLOSE_MODEL, close_model, &message));
    link_flush(link);
}
