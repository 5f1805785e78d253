#include "daemon/peer/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "daemon/base/log.h"

/* Steps and Reports need far less, so only a rare, large message has its buffer made again. */
#define LARGEST_IDLE_BUFFER (512 * KIB)

static int check_backlog(const Peer *peer) {
    return channel_unsent(&peer->channel) > MAX_MESSAGE_BYTES ? fail(ENOBUFS, "it does not read its answers")
                                                              : 0;
}

int peer_answer(Peer *peer, const Wire__ToClient *message) {
    int r = check_backlog(peer);

    return r < 0 ? r : channel_queue(&peer->channel, &message->base);
}

int peer_answer_packed(Peer *peer, const Channel *packed) {
    int r = check_backlog(peer);

    return r < 0 ? r : channel_queue_copy(&peer->channel, packed);
}

int peer_refuse(Peer *peer, int result) {
    Wire__Refusal refusal = WIRE__REFUSAL__INIT;

    refusal.code = (uint32_t)-result;
    refusal.cause = (char *)error_text();
    return peer_answer(peer, TO_CLIENT(REFUSAL, refusal, &refusal));
}

bool groups_have(const Groups *groups, gid_t wanted) {
    for (size_t i = 0; wanted != NO_GROUP && i < groups->n; i++)
        if (groups->ids[i] == wanted)
            return true;
    return false;
}

bool peer_is_admin(const Peer *peer) {
    return peer->credentials.uid == 0 || peer->credentials.uid == geteuid() ||
           groups_have(&peer->groups, peer->daemon->settings.admin_group);
}

int peer_defer(Peer *peer, int (*work)(Peer *peer), int (*then)(Peer *peer, int result)) {
    peer->task.work = work;
    peer->task.then = then;
    peer->task.outcome.result = 0;
    return 0;
}

void peer_set_backlog(Peer *peer, bool has_work) {
    if (peer->in_backlog)
        TAILQ_REMOVE(&peer->daemon->backlog, peer, backlog_link);
    if (has_work)
        TAILQ_INSERT_TAIL(&peer->daemon->backlog, peer, backlog_link);
    peer->in_backlog = has_work;
}

static void peer_free(Peer *peer) {
    Daemon *daemon = peer->daemon;
    Charge *charges[] = {&peer->connection, &peer->descriptors, &peer->buffers, &peer->leases,
                         &peer->subscription};

    if (peer->waiting)
        TAILQ_REMOVE(&daemon->waiting, peer, waiting_link);
    if (peer->watching)
        TAILQ_REMOVE(&daemon->watching, peer, watching_link);
    if (peer->subscription.amount)
        TAILQ_REMOVE(&daemon->subscribers, peer, subscriber_link);
    peer_set_backlog(peer, false);
    for (size_t i = 0; i < MAX_MODELS_PER_CLIENT; i++)
        if (peer->handles[i])
            handle_close(peer->handles[i]);
    upload_free(peer->upload);
    for (size_t i = 0; i < N_ELEMENTS(charges); i++)
        charge_force(charges[i], 0);
    sd_event_source_disable_unref(peer->source);
    channel_deinit(&peer->channel);
    TAILQ_REMOVE(&daemon->peers, peer, link);
    daemon->last_departure = now_ns();
    free(peer);
}

void peer_drop(Peer *peer) {
    if (!peer->task.then) {
        peer_free(peer);
        return;
    }
    peer->failed = true;
    sd_event_source_set_enabled(peer->source, SD_EVENT_OFF);
}

static void trim_if_idle(ByteQueue *queue) {
    if (queue->start < queue->end || queue->capacity <= LARGEST_IDLE_BUFFER)
        return;
    workers_free(queue->bytes);
    *queue = (ByteQueue){0};
}

/* The socket, the descriptors that wait for their messages, and the bytes on their way in and out. */
static int charge_channel(Peer *peer) {
    Channel *channel = &peer->channel;

    /* A worker may be unpacking from the incoming bytes. */
    if (!peer->task.on_worker)
        trim_if_idle(&channel->in);
    trim_if_idle(&channel->out);

    int r = charge_set(&peer->descriptors, 1 + channel->n_in_fds);
    return r < 0 ? r : charge_set(&peer->buffers, channel->in.capacity + channel->out.capacity);
}

/* Nothing more is read from a peer until it has caught up, so what it has sent takes bounded memory. */
static int send_and_poll(Peer *peer) {
    bool reading = !peer->task.then && !peer->in_backlog;
    int r = channel_flush(&peer->channel);

    /* The last messages of a peer that has hung up still count. */
    if (r < 0 && r != -EAGAIN && (reading || r != -ECONNRESET))
        return r;

    uint32_t events = (reading ? EPOLLIN : 0) | (r == -EAGAIN ? EPOLLOUT : 0);
    r = events ? sd_event_source_set_io_events(peer->source, events) : 0;
    if (r >= 0)
        r = sd_event_source_set_enabled(peer->source, events ? SD_EVENT_ON : SD_EVENT_OFF);
    return r < 0 ? fail(-r, "cannot poll the connection") : charge_channel(peer);
}

void peer_conclude(Peer *peer, int result) {
    if (!peer->failed && result == 0)
        result = send_and_poll(peer);
    if (!peer->failed && result == 0)
        return;
    if (!peer->failed && result != -ECONNRESET) {
        log_client(LOG_WARNING, peer->credentials.pid, "dropping process %d: %s", (int)peer->credentials.pid,
                   error_text());
        peer_refuse(peer, result);
        channel_flush(&peer->channel);
    }
    peer_drop(peer);
}

static int admit(Peer *peer, sd_event_io_handler_t on_socket) {
    socklen_t size = sizeof(peer->credentials);

    if (getsockopt(peer->channel.fd, SOL_SOCKET, SO_PEERCRED, &peer->credentials, &size) < 0)
        return fail_errno("cannot tell who connected");
    size = MOST_GROUPS * sizeof(gid_t);
    if (getsockopt(peer->channel.fd, SOL_SOCKET, SO_PEERGROUPS, peer->groups.ids, &size) == 0)
        peer->groups.n = size / sizeof(gid_t);
    peer->groups.ids[peer->groups.n++] = peer->credentials.gid;

    User *user = peer->user = user_get(peer->credentials.uid);
    if (!user)
        return fail_no_memory();
    peer->connection = (Charge){user, RESOURCE_CONNECTIONS};
    peer->descriptors = (Charge){user, RESOURCE_DESCRIPTORS};
    peer->buffers = peer->message_charge = (Charge){user, RESOURCE_MEMORY};
    peer->leases = (Charge){user, RESOURCE_LEASES};
    peer->subscription = (Charge){user, RESOURCE_SUBSCRIPTIONS};

    int r = charge_set(&peer->connection, 1);
    if (r < 0)
        return r;
    r = sd_event_add_io(peer->daemon->loop, &peer->source, peer->channel.fd, EPOLLIN, on_socket, peer);
    return r < 0 ? fail(-r, "cannot poll the connection") : 0;
}

static void close_on_worker(Channel *channel, int fd) {
    workers_close(fd, CONTAINER_OF(channel, Peer, channel)->user);
}

void peer_accept(Daemon *daemon, int fd, sd_event_io_handler_t on_socket) {
    Peer *peer = calloc(1, sizeof(*peer));

    if (!peer) {
        workers_close(fd, NULL);
        return;
    }
    peer->daemon = daemon;
    peer->id = ++daemon->last_peer_id;
    channel_init(&peer->channel, fd);
    peer->channel.close_foreign = close_on_worker;
    wire__counters__init(&peer->counters);
    TAILQ_INSERT_TAIL(&daemon->peers, peer, link);
    peer_conclude(peer, admit(peer, on_socket));
}
