#include "client/lib/connection.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/processors.h"
#include "base/system.h"
#include "base/text.h"
#include "proto/address.h"
#include "proto/directory.h"
#include "proto/exchange.h"
#include "proto/run_stats.h"

/* An attempt to connect costs a few system calls, and a daemon that is back is soon used again. */
#define FIRST_RETRY_INTERVAL (250 * MILLISECOND)
/* A daemon that is back answers within a few turns of the scheduler, and reading privately meanwhile would
 * cost more. A stopped one wastes this much of each interval. */
#define REGREETING_TIMEOUT (20 * MILLISECOND)
/* With these pauses, the waits for a daemon that keeps stalling fall from a third of the time to 3%. */
#define FIRST_PAUSE (2 * ANSWER_TIMEOUT)
#define LONGEST_PAUSE (32 * ANSWER_TIMEOUT)

/* A fast drive answers within this time, and waking a core that has gone idle would add a tenth. */
#define SPIN MILLISECOND
/* The daemon may need this very core. It then waits for a small part of a spin, and not for all of it. */
#define YIELD_INTERVAL (SPIN / 20)
/* Finding the core contested costs a time slice of a few milliseconds, which is little beside this. */
#define SPIN_PAUSE (200 * MILLISECOND)

static int degrade(Connection *connection, ConnectionState state, int result) {
    connection->state = state;
    connection->error = -result;
    text_copy_plain(connection->cause, sizeof(connection->cause), error_text());
    return result;
}

int connection_failure(const Connection *connection) {
    return fail(connection->error, "%s", connection->cause);
}

void connection_notify(const Connection *connection, const char *text) {
    char plain[1024];

    text_copy_plain(plain, sizeof(plain), text);
    if (connection->notice_handler)
        connection->notice_handler(plain, connection->notice_userdata);
    else {
        fprintf(stderr, "expertd: %s\n", plain);
        run_stats_repeat(run_stats_current(), plain);
    }
}

static bool is_open(const Connection *connection) {
    return connection->state == CONNECTION_UP || connection->state == CONNECTION_STALLED;
}

/* A single stall costs no pause. Each one that follows soon after doubles it, so that waiting for a daemon
 * that keeps stalling takes an ever smaller share of the time. */
static void note_stall(Connection *connection) {
    uint64_t now = now_ns();
    bool repeated = connection->paused_until && now < connection->paused_until + LONGEST_PAUSE;

    connection->pause = repeated ? MIN(MAX(2 * connection->pause, FIRST_PAUSE), LONGEST_PAUSE) : 0;
    connection->paused_until = now + connection->pause;
}

void connection_check_socket(Connection *connection) {
    connection->checked_at = descriptor_epoch();
    if (connection->channel.fd < 0 || descriptor_check(&connection->socket) >= 0)
        return;
    /* The channel's other descriptors may be the host's by now as well. */
    connection->channel.fd = connection->channel.out_fd = -1;
    connection->channel.n_in_fds = 0;
    connection->retry_at = 0;
    degrade(connection, CONNECTION_BROKEN,
            fail(EBADF, "this process no longer has its connection to the daemon"));
}

static void check_socket_if_in_doubt(Connection *connection) {
    if (connection->checked_at != descriptor_epoch())
        connection_check_socket(connection);
}

static void drop(Connection *connection) {
    connection_check_socket(connection);
    mappings_deinit(&connection->mappings);
    descriptor_close(&connection->socket);
    connection->channel.fd = -1;
    channel_deinit(&connection->channel);
    connection->bytes_read_before += connection->bytes_read;
    connection->bytes_read = 0;
    connection->awaits_ready = connection->awaits_model = 0;
    connection->opening = NULL;
    connection->state = CONNECTION_DOWN;
}

int connection_init(Connection *connection, const char *socket_path, unsigned flags) {
    *connection = (Connection){.socket_path = socket_path ? strdup(socket_path) : NULL,
                               .flags = flags,
                               .needs_arena = !(flags & EXPERTD_PASSIVE),
                               .socket = NO_DESCRIPTOR};
    channel_init(&connection->channel, -1);
    /* Under a quota, the time that is spent spinning is missing for the computing. */
    connection->spins_from = processors_quota("") < processors_allowed() ? UINT64_MAX : 0;
    return socket_path && !connection->socket_path ? fail_no_memory() : 0;
}

void connection_deinit(Connection *connection) {
    drop(connection);
    free(connection->socket_path);
}

void connection_need_arena(Connection *connection) {
    if (connection->needs_arena)
        return;
    connection->needs_arena = true;
    connection->retry_at = 0;
    drop(connection);
}

/* error_text() says why the daemon has turned the client away. If the client moves, the connection breaks. */
static void move_to_own_daemon(Connection *connection) {
    SocketPath own = address_of_user_daemon();
    char cause[512];

    if (connection->socket_path || (connection->flags & EXPERTD_PASSIVE) ||
        !LIST_EMPTY(&connection->mappings.directories))
        return;
    snprintf(cause, sizeof(cause), "%s", error_text());
    run_stats_start_own_daemon(run_stats_current());

    int probe = address_connect(own.text);
    error_describe("%s", cause);
    if (probe < 0)
        return;
    close(probe);
    connection->socket_path = strdup(own.text);
    connection->is_moving = connection->socket_path;
    connection->retry_at = 0;
    snprintf(connection->deferred_notice, sizeof(connection->deferred_notice), OWN_DAEMON_NOTICE, cause);
    degrade(connection, CONNECTION_BROKEN, -EPERM);
}

static int open_socket(Connection *connection) {
    Channel *channel = &connection->channel;
    int r = exchange_begin(channel, connection->socket_path,
                           connection->needs_arena ? ROLE_CLIENT : ROLE_PASSIVE);

    if (channel->fd < 0)
        return r;

    int taken = descriptor_take(&connection->socket, channel->fd);
    channel->fd = connection->socket.fd;
    mappings_init(&connection->mappings, &connection->socket);
    return taken < 0 ? taken : r;
}

static void start_connection(Connection *connection) {
    int r = open_socket(connection);

    connection->serial++;
    connection->is_moving = false;
    /* A daemon that accepts connections but never opens a model is tried less and less often. */
    connection->retry_interval =
        r < 0 ? FIRST_RETRY_INTERVAL
              : MIN(MAX(2 * connection->retry_interval, FIRST_RETRY_INTERVAL), ANSWER_TIMEOUT);
    connection->retry_at = now_ns() + connection->retry_interval;
    connection->state = CONNECTION_GREETING;
    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

static void finish_greeting(Connection *connection, uint64_t deadline) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&connection->channel, deadline, WIRE__TO_CLIENT__BODY_WELCOME, &answer);

    if (r == -EPERM)
        move_to_own_daemon(connection);
    if (r < 0) {
        degrade(connection, r == -ETIMEDOUT ? CONNECTION_GREETING : CONNECTION_BROKEN, r);
        return;
    }
    r = exchange_check_version(answer->welcome);
    if (r == 0 && connection->needs_arena && (r = channel_take_fd(&connection->channel)) >= 0)
        r = mappings_add_arena(&connection->mappings, r, answer->welcome->arena_bytes);
    /* The protocol calls the arena's size its budget, and the limit its target. */
    connection->arena_size = answer->welcome->budget_bytes;
    connection->arena_limit = answer->welcome->target_bytes;
    wire__to_client__free_unpacked(answer, NULL);
    connection->state = CONNECTION_UP;
    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

static void queue_close(Connection *connection, uint32_t handle) {
    Wire__CloseModel message = WIRE__CLOSE_MODEL__INIT;

    message.handle = handle;
    connection_queue(connection, TO_DAEMON(CLOSE_MODEL, close_model, &message));
}

static int take_model(Connection *connection, const Wire__ModelOpened *opened) {
    Registration *registration = connection->opening;
    int fd = channel_take_fd(&connection->channel);

    if (fd < 0)
        return fd;
    connection->retry_interval = 0;
    if (!registration) {
        close(fd);
        queue_close(connection, opened->handle);
        return 0;
    }
    registration->handle = opened->handle;
    registration->id = opened->model;
    registration->n_directories++;
    return mappings_add(&connection->mappings, &registration->directory, fd,
                        directory_size(connection->opening_slices));
}

/* A Ready's outcome goes to `ret_ready`, as connection_await_ready() returns it. */
static int take_answer(Connection *connection, const Wire__ToClient *answer, int *ret_ready) {
    bool refused = answer->body_case == WIRE__TO_CLIENT__BODY_REFUSAL;
    int r = refused ? exchange_failure(answer->refusal->code, answer->refusal->cause) : 0;

    if (connection->awaits_ready && answer->body_case == WIRE__TO_CLIENT__BODY_READY) {
        const Wire__Ready *ready = answer->ready;

        connection->awaits_ready--;
        connection->bytes_read = ready->bytes_read;
        if (*ready->notice)
            connection_notify(connection, ready->notice);
        *ret_ready = ready->code ? exchange_failure(ready->code, ready->cause) : !ready->pending;
        return 0;
    }
    if (!connection->awaits_model || !(refused || answer->body_case == WIRE__TO_CLIENT__BODY_MODEL_OPENED))
        return refused ? r : fail(EPROTO, "the daemon's answer does not fit the question");

    if (refused && connection->opening) {
        connection->opening->refused_on = connection->serial;
        connection->opening->refusal = r;
    }
    r = refused ? 0 : take_model(connection, answer->model_opened);
    if (connection->replaces_handle)
        queue_close(connection, connection->old_handle);
    connection->awaits_model = 0;
    connection->opening = NULL;
    if (refused && answer->refusal->code == EPERM)
        move_to_own_daemon(connection);
    return connection->is_moving ? -EPERM : r;
}

/* Takes answers until `*awaited`, one of the connection's two counts, is 0. Any failure but a timeout
 * breaks the connection. */
static int receive(Connection *connection, const unsigned *awaited, uint64_t deadline, int *ret_ready) {
    while (*awaited) {
        ProtobufCMessage *answer = NULL;
        int r = channel_await(&connection->channel, deadline, &wire__to_client__descriptor, &answer);

        if (r == -ETIMEDOUT)
            return r;
        if (r == 0)
            r = take_answer(connection, (Wire__ToClient *)answer, ret_ready);
        protobuf_c_message_free_unpacked(answer, NULL);
        if (r < 0)
            return degrade(connection, CONNECTION_BROKEN, r);
    }
    return 0;
}

static void maintain(Connection *connection, uint64_t timeout) {
    if (connection->state == CONNECTION_UP && !connection->awaits_model)
        check_socket_if_in_doubt(connection);
    else
        connection_check_socket(connection);
    if (connection->mappings.blanked && connection->state != CONNECTION_BROKEN)
        degrade(connection, CONNECTION_BROKEN, fail(ECONNRESET, "the daemon has gone"));
    if (connection->state == CONNECTION_BROKEN)
        drop(connection);
    if (connection->state == CONNECTION_DOWN && now_ns() >= connection->retry_at) {
        /* A daemon that has not failed yet gets the full timeout. */
        timeout = MAX(timeout, connection->retry_at ? REGREETING_TIMEOUT : ANSWER_TIMEOUT);
        start_connection(connection);
    }
    if (connection->state == CONNECTION_GREETING)
        finish_greeting(connection, now_ns() + timeout);
    if (is_open(connection))
        receive(connection, &connection->awaits_ready, 0, &(int){0});
    if (is_open(connection))
        receive(connection, &connection->awaits_model, 0, &(int){0});
    if (connection->state == CONNECTION_STALLED && !connection->awaits_ready &&
        now_ns() >= connection->paused_until)
        connection->state = CONNECTION_UP;
}

void connection_maintain(Connection *connection, uint64_t timeout) {
    maintain(connection, timeout);
    if (connection->is_moving)
        maintain(connection, timeout);
}

void connection_queue(Connection *connection, const Wire__ToDaemon *message) {
    int r = is_open(connection) ? channel_queue(&connection->channel, &message->base) : 0;

    if (r < 0)
        degrade(connection, CONNECTION_BROKEN, r);
}

void connection_flush(Connection *connection) {
    check_socket_if_in_doubt(connection);

    int r = is_open(connection) ? channel_flush(&connection->channel) : 0;
    if (r < 0 && r != -EAGAIN)
        degrade(connection, CONNECTION_BROKEN, r);
}

/* A busy program keeps a core that is yielded for a whole time slice, where a thread that sleeps gets it back
 * on waking. So a yield that took long stops the spinning for a while. */
bool connection_spin(Connection *connection, bool (*has_come)(const void *userdata), const void *userdata) {
    uint64_t start = now_ns(), yielded_at = start;

    for (uint64_t now = start; now < start + SPIN && now >= connection->spins_from; now = now_ns()) {
        if (has_come(userdata))
            return true;
        processor_relax();
        if (now < yielded_at + YIELD_INTERVAL)
            continue;
        sched_yield();
        yielded_at = now_ns();
        if (yielded_at > now + SPIN)
            connection->spins_from = yielded_at + SPIN_PAUSE;
    }
    return false;
}

static bool has_answer(const void *connection) {
    struct pollfd watch = {((const Connection *)connection)->channel.fd, POLLIN, 0};

    return poll(&watch, 1, 0) != 0;
}

static void queue_wait(Connection *connection) {
    Wire__Progress progress = WIRE__PROGRESS__INIT;

    progress.wait = true;
    connection_queue(connection, TO_DAEMON(PROGRESS, progress, &progress));
}

void connection_ask_for_ready(Connection *connection) {
    if (connection->state != CONNECTION_UP || connection->awaits_ready)
        return;
    queue_wait(connection);
    connection->awaits_ready++;
}

int connection_await_ready(Connection *connection) {
    int ready = 0;

    connection_check_socket(connection);
    if (connection->state != CONNECTION_UP)
        return connection_failure(connection);
    connection->awaits_ready++;
    /* channel_await() meets any failure again. */
    if (channel_flush(&connection->channel) == 0)
        connection_spin(connection, has_answer, connection);

    int r = receive(connection, &connection->awaits_ready, now_ns() + ANSWER_TIMEOUT, &ready);
    if (r < 0 && connection->state == CONNECTION_UP) {
        note_stall(connection);
        degrade(connection, CONNECTION_STALLED, r);
    }
    return r < 0 ? r : ready;
}

static int await_model(Connection *connection, const expertd_catalog *catalog, uint64_t deadline) {
    int r = receive(connection, &connection->awaits_model, deadline, &(int){0});

    return r < 0 && connection->state == CONNECTION_UP
               ? fail(ETIMEDOUT, "the daemon has not opened %s yet", catalog->name)
               : r;
}

int connection_register(Connection *connection, const expertd_catalog *catalog, Registration *registration,
                        uint64_t version, uint64_t timeout) {
    uint64_t deadline = now_ns() + timeout;

    connection_check_socket(connection);

    /* The daemon takes one catalog at a time, so another model's must be answered first. */
    int r = connection->state == CONNECTION_UP ? await_model(connection, catalog, deadline)
                                               : connection_failure(connection);

    if (r < 0)
        return r;
    if (*connection->deferred_notice)
        connection_notify(connection, connection->deferred_notice);
    *connection->deferred_notice = '\0';

    MirrorNotice notice;
    r = catalog_messages_send(&connection->channel, catalog, connection->flags, &notice);
    if (*notice.text && !connection->has_missed_mirror)
        connection_notify(connection, notice.text);
    connection->has_missed_mirror = *notice.text;
    if (r == -ETIMEDOUT) {
        note_stall(connection);
        connection->retry_at = MAX(connection->retry_at, connection->paused_until);
    }
    if (r < 0)
        return degrade(connection, CONNECTION_BROKEN, r);

    connection->replaces_handle = registration->directory.bytes;
    connection->old_handle = registration->handle;
    mappings_remove(&registration->directory);
    registration->version = version;
    connection->awaits_model = 1;
    connection->opening = registration;
    connection->opening_slices = catalog->n_extents;
    r = await_model(connection, catalog, deadline);
    if (r != 0 || registration->refused_on != connection->serial)
        return r;
    /* A private model's refusal says all that there is to say. */
    if (registration->refusal == -EPERM)
        return -EPERM;
    return fail(-registration->refusal, "the daemon refused %s: %s", catalog->name, error_text());
}

void connection_unregister(Connection *connection, Registration *registration, bool idle) {
    if (connection->opening == registration)
        connection->opening = NULL;
    if (!registration->directory.bytes)
        return;
    mappings_remove(&registration->directory);
    /* Only a Ready tells how much was read, and reads that were never waited for have had none. */
    if (idle && connection->state == CONNECTION_UP) {
        queue_wait(connection);
        connection_await_ready(connection);
    }
    queue_close(connection, registration->handle);
    connection_flush(connection);
}
