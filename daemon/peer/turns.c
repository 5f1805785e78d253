#include "daemon/peer/turns.h"

#include <errno.h>

#include "base/error.h"
#include "daemon/peer/admission.h"
#include "daemon/peer/commands.h"
#include "daemon/peer/opening.h"
#include "daemon/peer/requests.h"
#include "daemon/peer/stats.h"

#define MESSAGES_PER_TURN 64
/* Larger messages would make a turn long, so a worker unpacks and frees them. */
#define LARGE_MESSAGE (32 * KIB)
/* Unpacked, a message that is all empty submessages takes nearly this many times its size. */
#define UNPACKED_FACTOR 64

/* A failure is a breach of the protocol. */
static int dispatch(Peer *peer) {
    const Wire__ToDaemon *message = peer->message;

    if (peer->greeted == (message->body_case == WIRE__TO_DAEMON__BODY_HELLO))
        return fail(EPROTO, "Hello must come first, and once");

    /* A peer that speaks has stopped waiting. It still gets its answer, so that both sides keep count. */
    int r = peer->waiting ? request_send_ready(peer, false) : 0;
    if (r < 0)
        return r;

    switch (message->body_case) {
    case WIRE__TO_DAEMON__BODY_HELLO:
        return admission_greet(peer);
    case WIRE__TO_DAEMON__BODY_CATALOG_PIECE:
        return opening_add_message(peer);
    case WIRE__TO_DAEMON__BODY_CLOSE_MODEL:
        return opening_close_model(peer, message->close_model);
    case WIRE__TO_DAEMON__BODY_STEP:
        return request_step(peer, message->step);
    case WIRE__TO_DAEMON__BODY_PREFETCH:
        return request_prefetch(peer, message->prefetch);
    case WIRE__TO_DAEMON__BODY_PROGRESS:
        return request_progress(peer, message->progress);
    case WIRE__TO_DAEMON__BODY_FINISH:
        request_end(peer);
        return 0;
    case WIRE__TO_DAEMON__BODY_REPORT:
        stats_take_report(peer, message->report);
        return 0;
    case WIRE__TO_DAEMON__BODY_GET_STATS:
        return stats_answer(peer);
    default:
        return commands_dispatch(peer);
    }
}

static void free_message(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

static void end_message(Peer *peer) {
    if (peer->message && peer->message_charge.amount)
        workers_defer(free_message, peer->message);
    else if (peer->message)
        free_message(peer->message);
    peer->message = NULL;
    charge_force(&peer->message_charge, 0);
}

static int unpack(Peer *peer) {
    ProtobufCMessage *message = NULL;
    int r = channel_next(&peer->channel, &wire__to_daemon__descriptor, &message);

    peer->message = (Wire__ToDaemon *)message;
    return r;
}

static int dispatch_unpacked(Peer *peer, int result) {
    return result < 0 || peer->failed ? MIN(result, 0) : dispatch(peer);
}

/* Returns 1 if it took a message, and 0 if none is complete. */
static int take_message(Peer *peer) {
    size_t size = channel_next_size(&peer->channel);
    int r;

    if (size > LARGE_MESSAGE) {
        r = quota_check(peer->user, RESOURCE_MEMORY);
        charge_force(&peer->message_charge, size * UNPACKED_FACTOR);
        return r < 0 ? r : 1 + peer_defer(peer, unpack, dispatch_unpacked);
    }
    r = unpack(peer);
    if (r > 0)
        r = dispatch(peer);
    else if (r == 0)
        return 0;
    return r < 0 ? r : 1;
}

static int resume_task(Peer *peer) {
    int (*then)(Peer *, int) = peer->task.then;

    peer->task.then = NULL;

    int r = then(peer, job_result_take(&peer->task.outcome));
    return r < 0 ? r : 1;
}

/* Returns 1 if it did something, and 0 if there was nothing to do. */
static int do_next(Peer *peer) {
    if (peer->task.then)
        return resume_task(peer);
    if (peer->failed)
        return 0;
    if (opening_is_due(peer)) {
        int r = opening_begin(peer);
        return r < 0 ? r : 1;
    }
    return take_message(peer);
}

static void take_turn(Peer *peer);

static void task_run(Job *job) {
    Peer *peer = CONTAINER_OF(job, Peer, task.job);

    job_result_keep(&peer->task.outcome, peer->task.work(peer));
}

static void task_done(Job *job) {
    Peer *peer = CONTAINER_OF(job, Peer, task.job);

    peer->task.on_worker = false;
    take_turn(peer);
}

static void take_turn(Peer *peer) {
    uint64_t deadline = (peer->active_at = now_ns()) + TIME_PER_TURN;
    int r = peer->task.on_worker ? 0 : 1;

    for (int n = 0; r > 0 && n < MESSAGES_PER_TURN && (!n || now_ns() < deadline); n++) {
        r = do_next(peer);
        if (peer->task.then)
            break;
        end_message(peer);
    }
    if (peer->task.then && peer->task.work && !peer->task.on_worker) {
        peer->task.on_worker = true;
        peer->task.job = (Job){.run = task_run, .done = task_done};
        workers_submit(&peer->task.job);
    }
    peer_set_backlog(peer, r > 0 && !peer->task.on_worker);
    peer_conclude(peer, MIN(r, 0));
}

static int on_socket(sd_event_source *source, int fd, uint32_t events, void *userdata) {
    Peer *peer = userdata;
    bool reading = (events & ~EPOLLOUT) && !peer->task.then && !peer->in_backlog;
    int r = reading ? channel_fill(&peer->channel) : -EAGAIN;

    if (r == 0)
        take_turn(peer);
    else
        peer_conclude(peer, r == -EAGAIN ? 0 : r);
    return 0;
}

void turns_accept(Daemon *daemon, int fd) {
    peer_accept(daemon, fd, on_socket);
}

void turns_serve_backlog(Daemon *daemon) {
    if (!TAILQ_EMPTY(&daemon->backlog))
        take_turn(TAILQ_FIRST(&daemon->backlog));
}
