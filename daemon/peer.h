/* One connection. Nothing that a peer sends is trusted: a breach of the protocol gets a Refusal and ends
 * the connection, and whatever the peer held goes with it. */
#pragma once

#include <sys/socket.h>

#include "daemon/model/models.h"
#include "proto/channel.h"

typedef struct Server Server;

struct Peer {
    Server *server;
    TAILQ_ENTRY(Peer) link;
    uint64_t id;
    Channel channel;
    sd_event_source *source;
    struct ucred credentials;
    char program[64];
    bool greeted, observer;

    CatalogUpload *upload;
    Handle *handles[MAX_MODELS_PER_CLIENT];
    Handle *latest; /* named by the last Step: Reports count toward it */
    Handle *busy;   /* has the connection's request */
    bool waiting;   /* is owed a Ready; in server->waiting */
    TAILQ_ENTRY(Peer) in_waiting;
    uint64_t active_at; /* its last message, or its last Ready */

    bool subscribed, sees_everyone; /* in server->subscribers */
    bool left_behind;               /* a Routed could not be queued */
    TAILQ_ENTRY(Peer) in_subscribers;

    Wire__Counters counters;
};

/* Takes `fd`. A peer that cannot be served is told why and dropped. */
void peer_accept(Server *server, int fd);
void peer_free(Peer *peer);

/* Queues an answer. */
int peer_answer(Peer *peer, const Wire__ToClient *message);
/* Queues a Refusal with the current error_text(). */
int peer_refuse(Peer *peer, int result);
/* Ends each turn with a peer: sends what is queued or, if `result` is a failure, frees the peer. */
void peer_conclude(Peer *peer, int result);
