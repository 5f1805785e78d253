#include "client/lib/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "proto/directory.h"
#include "proto/exchange.h"

#define RETRY_INTERVAL (250 * MILLISECOND)
#define CATALOG_TIMEOUT (10 * SECOND)
#define EXTENTS_PER_PIECE 1024

/* Counted rather than asked for with getpid(), which would be a system call on the hit path. */
static atomic_uint process_forks;

static void count_fork(void) {
    process_forks++;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

static int degrade(Connection *connection, ConnectionState state, int result) {
    connection->state = state;
    connection->error = -result;
    text_copy_plain(connection->cause, sizeof(connection->cause), error_text());
    return result;
}

int connection_failure(const Connection *connection) {
    return fail(connection->error, "%s", connection->cause);
}

static void drop(Connection *connection) {
    mappings_close(&connection->mappings, connection->forks != process_forks);
    channel_deinit(&connection->channel);
    connection->bytes_read_before += connection->bytes_read;
    connection->bytes_read = 0;
    connection->state = CONNECTION_DOWN;
}

/* A child must not speak on its parent's connection. */
static void leave_if_forked(Connection *connection) {
    if (connection->state != CONNECTION_DOWN && connection->forks != process_forks) {
        drop(connection);
        connection->retry_at = 0;
    }
}

int connection_init(Connection *connection, const char *socket_path, bool passive) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_forks);
    *connection = (Connection){.socket_path = socket_path ? strdup(socket_path) : NULL, .passive = passive};
    channel_init(&connection->channel, -1);
    return socket_path && !connection->socket_path ? fail_no_memory() : 0;
}

void connection_deinit(Connection *connection) {
    drop(connection);
    free(connection->socket_path);
}

static void start_connection(Connection *connection) {
    int r = exchange_begin(&connection->channel, connection->socket_path, false);

    connection->serial++;
    connection->forks = process_forks;
    connection->retry_at = now_ns() + RETRY_INTERVAL;
    connection->state = CONNECTION_GREETING;
    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

static void finish_greeting(Connection *connection, uint64_t deadline) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&connection->channel, deadline, WIRE__TO_CLIENT__BODY_WELCOME, &answer);

    if (r < 0) {
        degrade(connection, r == -ETIMEDOUT ? CONNECTION_GREETING : CONNECTION_BROKEN, r);
        return;
    }
    connection->arena_uncommitted =
        answer->welcome->budget_bytes - MIN(answer->welcome->budget_bytes, answer->welcome->committed_bytes);
    r = channel_take_fd(&connection->channel);
    if (r >= 0)
        r = mappings_open(&connection->mappings, connection->channel.fd, r, answer->welcome->arena_bytes);
    wire__to_client__free_unpacked(answer, NULL);
    connection->state = CONNECTION_UP;
    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

static int receive_ready(Connection *connection, uint64_t deadline) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&connection->channel, deadline, WIRE__TO_CLIENT__BODY_READY, &answer);

    if (r < 0)
        return degrade(connection, r == -ETIMEDOUT ? CONNECTION_STALLED : CONNECTION_BROKEN, r);
    connection->state = CONNECTION_UP;
    connection->bytes_read = answer->ready->bytes_read;
    if (answer->ready->code)
        r = exchange_failure(answer->ready->code, answer->ready->cause);
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

void connection_maintain(Connection *connection, uint64_t timeout) {
    leave_if_forked(connection);
    if (connection->mappings.hung_up && connection->state != CONNECTION_BROKEN)
        degrade(connection, CONNECTION_BROKEN, fail(ECONNRESET, "the daemon has gone"));
    if (connection->state == CONNECTION_BROKEN)
        drop(connection);
    if (connection->state == CONNECTION_DOWN && now_ns() >= connection->retry_at) {
        start_connection(connection);
        /* A daemon that is back answers at once; reading privately meanwhile would cost more. */
        timeout = MAX(timeout, 20 * MILLISECOND);
    }
    if (connection->state == CONNECTION_GREETING)
        finish_greeting(connection, now_ns() + timeout);
    else if (connection->state == CONNECTION_STALLED)
        receive_ready(connection, 0);
}

void connection_queue(Connection *connection, const Wire__ToDaemon *message) {
    int r = connection->state == CONNECTION_UP || connection->state == CONNECTION_STALLED
                ? channel_queue(&connection->channel, &message->base)
                : 0;

    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

void connection_flush(Connection *connection) {
    bool may_speak = (connection->state == CONNECTION_UP || connection->state == CONNECTION_STALLED) &&
                     connection->forks == process_forks;
    int r = may_speak ? channel_flush(&connection->channel) : 0;

    if (r < 0 && r != -EAGAIN)
        degrade(connection, CONNECTION_BROKEN, r);
}

int connection_await_ready(Connection *connection) {
    return connection->state == CONNECTION_UP ? receive_ready(connection, now_ns() + ANSWER_TIMEOUT)
                                              : connection_failure(connection);
}

static int send_piece(Connection *connection, Wire__CatalogPiece *piece) {
    int r = channel_queue(&connection->channel, &TO_DAEMON(CATALOG_PIECE, catalog_piece, piece)->base);

    return r < 0 ? r : channel_await(&connection->channel, now_ns() + ANSWER_TIMEOUT, NULL, NULL);
}

/* The daemon sets O_DIRECT on what it gets, so it gets a description of its own. */
static int send_file(Connection *connection, int fd) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    int dedicated = fd_reopen_read_only(fd);

    if (dedicated < 0)
        return dedicated;

    int r = channel_attach(&connection->channel, dedicated);
    close(dedicated);
    piece.has_file = true;
    return r < 0 ? r : send_piece(connection, &piece);
}

static int send_group(Connection *connection, const CatalogGroup *group) {
    Wire__CatalogPiece piece = WIRE__CATALOG_PIECE__INIT;
    Wire__Group message = WIRE__GROUP__INIT, *list = &message;

    message.layer = group->layer;
    message.n_experts = group->n_experts;
    message.n_parts = group->n_parts;
    piece.n_groups = 1;
    piece.groups = &list;
    return send_piece(connection, &piece);
}

static int send_extents(Connection *connection, const expertd_extent *extents, size_t n) {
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
    return send_piece(connection, &piece);
}

static int send_catalog(Connection *connection, const expertd_catalog *catalog) {
    Wire__CatalogPiece last = WIRE__CATALOG_PIECE__INIT;
    int r = 0;

    for (size_t i = 0; r == 0 && i < catalog->n_files; i++)
        r = send_file(connection, catalog->files[i].fd);
    for (size_t i = 0; r == 0 && i < catalog->n_groups; i++)
        r = send_group(connection, &catalog->groups[i]);
    for (size_t i = 0; r == 0 && i < catalog->n_extents; i += EXTENTS_PER_PIECE)
        r = send_extents(connection, catalog->extents + i, MIN(EXTENTS_PER_PIECE, catalog->n_extents - i));
    last.last = true;
    last.passive = connection->passive;
    last.name = (char *)catalog->name;
    return r < 0 ? r : send_piece(connection, &last);
}

int connection_register(Connection *connection, const expertd_catalog *catalog, Registration *registration) {
    Wire__ToClient *answer = NULL;
    int r = send_catalog(connection, catalog);

    if (r < 0)
        return degrade(connection, CONNECTION_BROKEN, r);
    r = exchange_receive(&connection->channel, now_ns() + CATALOG_TIMEOUT, WIRE__TO_CLIENT__BODY_MODEL_OPENED,
                         &answer);
    if (r == -ETIMEDOUT || r == -ECONNRESET || r == -EPROTO)
        return degrade(connection, CONNECTION_BROKEN, r);
    if (r < 0)
        return fail(-r, "the daemon refused %s: %s", catalog->name, error_text());

    registration->handle = answer->model_opened->handle;
    registration->id = answer->model_opened->model;
    wire__to_client__free_unpacked(answer, NULL);
    r = channel_take_fd(&connection->channel);
    if (r >= 0)
        r = mappings_add(&connection->mappings, &registration->directory, r,
                         catalog->n_extents * sizeof(DirectoryEntry));
    return r < 0 ? degrade(connection, CONNECTION_BROKEN, r) : 0;
}

void connection_unregister(Connection *connection, Registration *registration, bool idle) {
    Wire__CloseModel message = WIRE__CLOSE_MODEL__INIT;
    Wire__Progress progress = WIRE__PROGRESS__INIT;

    leave_if_forked(connection);
    if (!registration->directory.bytes)
        return;
    mappings_remove(&connection->mappings, &registration->directory);
    /* Only a Ready tells how much was read, and reads that were never waited for have had none. */
    progress.wait = true;
    if (idle && connection->state == CONNECTION_UP) {
        connection_queue(connection, TO_DAEMON(PROGRESS, progress, &progress));
        connection_await_ready(connection);
    }
    message.handle = registration->handle;
    connection_queue(connection, TO_DAEMON(CLOSE_MODEL, close_model, &message));
    connection_flush(connection);
}
