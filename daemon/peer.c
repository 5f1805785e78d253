#include "daemon/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "daemon/base/log.h"
#include "daemon/dispatch.h"
#include "daemon/server.h"

int peer_answer(Peer *peer, const Wire__ToClient *message) {
    if (channel_unsent(&peer->channel) > MAX_MESSAGE_BYTES)
        return fail(ENOBUFS, "it does not read its answers");
    return channel_queue(&peer->channel, &message->base);
}

int peer_refuse(Peer *peer, int result) {
    Wire__Refusal refusal = WIRE__REFUSAL__INIT;

    refusal.code = (uint32_t)-result;
    refusal.cause = (char *)error_text();
    return peer_answer(peer, TO_CLIENT(REFUSAL, refusal, &refusal));
}

static int send_queued(Peer *peer) {
    int r = channel_flush(&peer->channel);

    if (r < 0 && r != -EAGAIN)
        return r;
    r = sd_event_source_set_io_events(peer->source, EPOLLIN | (r == -EAGAIN ? EPOLLOUT : 0));
    return r < 0 ? fail(-r, "cannot watch the connection") : 0;
}

void peer_conclude(Peer *peer, int result) {
    if (result == 0)
        result = send_queued(peer);
    if (result == 0)
        return;
    if (result != -ECONNRESET) {
        log_client(LOG_WARNING, peer->credentials.pid, "dropping process %d: %s", (int)peer->credentials.pid,
                   error_text());
        peer_refuse(peer, result);
        channel_flush(&peer->channel);
    }
    peer_free(peer);
}

/* One read a turn, so that a flood from one peer cannot keep the others waiting. */
static int receive(Peer *peer) {
    ProtobufCMessage *message;
    int r = channel_fill(&peer->channel);

    if (r < 0)
        return r == -EAGAIN ? 0 : r;
    peer->active_at = now_ns();
    while ((r = channel_next(&peer->channel, &wire__to_daemon__descriptor, &message)) > 0) {
        r = dispatch(peer, (Wire__ToDaemon *)message);
        protobuf_c_message_free_unpacked(message, NULL);
        if (r < 0)
            break;
    }
    return r;
}

static int on_socket(sd_event_source *source, int fd, uint32_t events, void *peer) {
    peer_conclude(peer, events & ~EPOLLOUT ? receive(peer) : 0);
    return 0;
}

static int admit(Peer *peer) {
    socklen_t size = sizeof(peer->credentials);
    size_t n_of_user = 0;
    const Peer *other;

    if (getsockopt(peer->channel.fd, SOL_SOCKET, SO_PEERCRED, &peer->credentials, &size) < 0)
        return fail_errno("cannot tell who connected");
    TAILQ_FOREACH (other, &peer->server->peers, link)
        n_of_user += other->credentials.uid == peer->credentials.uid;
    if (n_of_user > MAX_CLIENTS_PER_USER)
        return fail(EUSERS, "a user may have at most %d connections", MAX_CLIENTS_PER_USER);

    int r = sd_event_add_io(peer->server->loop, &peer->source, peer->channel.fd, EPOLLIN, on_socket, peer);
    return r < 0 ? fail(-r, "cannot watch the connection") : 0;
}

static void close_on_worker(Channel *channel, int fd) {
    workers_close(fd);
}

void peer_accept(Server *server, int fd) {
    Peer *peer = calloc(1, sizeof(*peer));

    if (!peer) {
        workers_close(fd);
        return;
    }
    peer->server = server;
    peer->id = ++server->last_peer_id;
    channel_init(&peer->channel, fd);
    peer->channel.close_foreign = close_on_worker;
    wire__counters__init(&peer->counters);
    TAILQ_INSERT_TAIL(&server->peers, peer, link);
    peer_conclude(peer, admit(peer));
}

void peer_free(Peer *peer) {
    Server *server = peer->server;

    if (peer->waiting)
        TAILQ_REMOVE(&server->waiting, peer, in_waiting);
    if (peer->subscribed)
        TAILQ_REMOVE(&server->subscribers, peer, in_subscribers);
    for (size_t i = 0; i < MAX_MODELS_PER_CLIENT; i++)
        if (peer->handles[i])
            handle_close(&server->cache, peer->handles[i]);
    upload_free(peer->upload);
    sd_event_source_disable_unref(peer->source);
    channel_deinit(&peer->channel);
    TAILQ_REMOVE(&server->peers, peer, link);
    server->last_departure = now_ns();
    free(peer);
}
