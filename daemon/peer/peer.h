/* One connection, which the event loop owns. Nothing that a peer sends is trusted: a breach of the
 * protocol gets a Refusal and ends the connection. All that it makes the daemon hold is charged to its
 * user, and goes with it. */
#pragma once

#include <sys/socket.h>

#include "daemon/core/daemon.h"
#include "daemon/model/handle.h"
#include "proto/channel.h"
#include "proto/messages.h"
#include "proto/pace.h"

/* The rest of a message that is too long for one turn. Until it ends, the peer's next message waits, and the
 * peer is not freed even if it has failed. So `then` always runs, and can free what the task holds. */
typedef struct {
    int (*work)(Peer *peer);             /* on a worker; NULL to go on in the next turn */
    int (*then)(Peer *peer, int result); /* on the event loop; it may set another task */
    void *data;
    bool on_worker;
    JobResult outcome;
    Job job;
} PeerTask;

/* Someone in more groups than this has the rights of their primary group alone. */
#define MOST_GROUPS 1024

typedef struct {
    gid_t ids[MOST_GROUPS + 1];
    size_t n;
} Groups;

bool groups_have(const Groups *groups, gid_t wanted);

struct Peer {
    Daemon *daemon;
    TAILQ_ENTRY(Peer) link;
    uint64_t id;
    Channel channel;
    sd_event_source *source;
    struct ucred credentials;
    Groups groups;
    User *user;
    Charge connection, descriptors, buffers;
    char program[64];
    bool greeted, observer, awaits_stop;
    uint64_t greeted_at;
    bool failed; /* it is to be freed once its task has ended */
    Wire__Counters counters;
    uint64_t n_reports;
    uint64_t read_at_report; /* its count of bytes read, at the last Report */
    struct {
        Wire__Pace newer, all; /* `all` also has the period before `newer` */
    } lately[N_PHASES];
    uint32_t n_threads, most_threads;
    char notice[1024]; /* for its next Ready */

    Wire__ToDaemon *message; /* the one that is being handled */
    Charge message_charge;   /* for a large one */
    PeerTask task;
    bool in_backlog;
    TAILQ_ENTRY(Peer) backlog_link;

    CatalogUpload *upload;
    Handle *handles[MAX_MODELS_PER_CLIENT];
    Handle *latest; /* named by the last Step; Reports count toward it */
    Handle *busy;   /* has the connection's request */

    bool watching;
    TAILQ_ENTRY(Peer) watching_link;
    uint32_t n_awaited; /* the slices that it is waiting for, as far as it has been told */

    bool waiting;
    TAILQ_ENTRY(Peer) waiting_link;
    uint64_t active_at;     /* its last message, or its last Ready */
    uint64_t starved_since; /* 0 unless it is waiting and can get no room */
    uint64_t blocked_since; /* since when nobody else has got any either */
    uint64_t reads_seen;    /* the daemon's count at that time */
    uint64_t yields_until, yield_time;
    Charge leases;

    Charge subscription;
    bool sees_everyone;
    bool left_behind; /* a Routed could not be queued */
    TAILQ_ENTRY(Peer) subscriber_link;
};

static inline Handle *peer_find_handle(const Peer *peer, uint32_t number) {
    return number < MAX_MODELS_PER_CLIENT ? peer->handles[number] : NULL;
}

/* Takes `fd`, and calls `on_socket` with the peer for its events. One that cannot be served is told why. */
void peer_accept(Daemon *daemon, int fd, sd_event_io_handler_t on_socket);
/* Frees the peer, at once or when its task has ended. */
void peer_drop(Peer *peer);
bool peer_is_admin(const Peer *peer);

/* These queue a message. The last two send what a worker has packed, and the current error_text(). */
int peer_answer(Peer *peer, const Wire__ToClient *message);
int peer_answer_packed(Peer *peer, const Channel *packed);
int peer_refuse(Peer *peer, int result);

/* Sets the peer's task, and returns 0. The task's `data` is the caller's to set. */
int peer_defer(Peer *peer, int (*work)(Peer *peer), int (*then)(Peer *peer, int result));
/* Whether it has a turn coming without any event. */
void peer_set_backlog(Peer *peer, bool has_work);

/* Ends each turn with a peer. It sends what is queued or, if `result` is a failure, drops the peer. */
void peer_conclude(Peer *peer, int result);
