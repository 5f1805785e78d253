#include "daemon/leases.h"

#include <errno.h>

#include "base/clock.h"

#define CHECK_INTERVAL (100 * MILLISECOND)
/* These two are well below the 2 s after which a waiting client gives up on the daemon. */
#define LEASE_TIMEOUT (700 * MILLISECOND)
#define PENDING_INTERVAL SECOND
/* After this the room may never come, and the client does better to read the slice itself. */
#define STARVATION_TIMEOUT (5 * SECOND)
#define SHORTEST_YIELD (2 * SECOND)
#define LONGEST_YIELD (64 * SECOND)

void leases_begin_waiting(Peer *peer) {
    peer->waiting = true;
    TAILQ_INSERT_TAIL(&peer->daemon->waiting, peer, waiting_link);
}

static int send_ready(Peer *peer, bool pending) {
    Wire__Ready ready = WIRE__READY__INIT;
    int error = peer->busy ? cache_request_error(peer->busy->client) : 0;

    if (error) {
        ready.code = (uint32_t)error;
        ready.cause = error == EFBIG    ? "the arena, less its pins, is smaller than one slice"
                      : error == ENOMEM ? "the daemon is out of memory"
                                        : peer->busy->read_failure;
    }
    ready.bytes_read = peer->counters.bytes_read;
    ready.pending = pending;
    ready.notice = peer->notice;
    TAILQ_REMOVE(&peer->daemon->waiting, peer, waiting_link);
    peer->waiting = false;
    peer->active_at = now_ns();
    peer->starved_since = pending ? peer->starved_since : 0;

    int r = peer_answer(peer, TO_CLIENT(READY, ready, &ready));
    *peer->notice = '\0';
    return r;
}

int leases_end_waiting(Peer *peer) {
    return send_ready(peer, false);
}

void leases_apply_yielding(const Peer *peer, const Handle *handle) {
    cache_client_set_yielding(handle->client, peer->active_at < peer->yields_until);
}

static bool is_ready(const Peer *peer) {
    return !peer->busy || cache_request_is_ready(peer->busy->client);
}

bool leases_owe_answer(const Daemon *daemon) {
    const Peer *peer;

    TAILQ_FOREACH (peer, &daemon->waiting, waiting_link)
        if (is_ready(peer))
            return true;
    return false;
}

void leases_answer_waiting(Daemon *daemon) {
    for (Peer *peer = TAILQ_FIRST(&daemon->waiting), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, waiting_link);
        if (is_ready(peer))
            peer_conclude(peer, send_ready(peer, false));
    }
}

/* What one look at every request finds. */
typedef struct {
    const User *short_user; /* one that lacks room */
    bool several_short;
    bool deadlocked; /* a client has starved for long, and nobody has been served meanwhile */
} Shortage;

static void survey(Peer *peer, uint64_t now, Shortage *shortage) {
    RequestStatus status = peer->busy ? cache_request_status(peer->busy->client) : (RequestStatus){0};
    uint64_t reads = peer->daemon->counters.reads;

    charge_force(&peer->leases, status.held_blocks);
    if (status.lacks_room) {
        shortage->several_short |= shortage->short_user && shortage->short_user != peer->user;
        shortage->short_user = peer->user;
    }
    if (!peer->waiting)
        return;
    if (!status.starved || !peer->starved_since || peer->reads_seen != reads) {
        peer->blocked_since = now;
        peer->reads_seen = reads;
    }
    peer->starved_since = !status.starved ? 0 : peer->starved_since ? peer->starved_since : now;
    if (now - peer->blocked_since >= LEASE_TIMEOUT) {
        shortage->deadlocked = true;
        peer->blocked_since = now;
    }

    bool is_hopeful = status.starved ? now - peer->starved_since < STARVATION_TIMEOUT
                                     : status.progress_at > peer->active_at;
    if (is_hopeful && now >= peer->active_at + PENDING_INTERVAL)
        peer_conclude(peer, send_ready(peer, true));
}

/* The time doubles for a client that has to be made to yield again and again. */
static void make_yield(Peer *peer, uint64_t now) {
    if (now >= peer->yields_until) {
        bool is_repeat = peer->yields_until && now < peer->yields_until + LONGEST_YIELD;

        peer->yield_time = is_repeat ? MIN(2 * peer->yield_time, LONGEST_YIELD) : SHORTEST_YIELD;
        peer->yields_until = now + peer->yield_time;
    }
    cache_client_set_yielding(peer->busy->client, true);
}

static bool revoke_leases(Daemon *daemon, uint64_t now, const Shortage *shortage) {
    uint64_t half = cache_stats(daemon->cache).unpinned / 2, before = daemon->revocations;
    Peer *peer;

    TAILQ_FOREACH (peer, &daemon->peers, link) {
        if (!peer->busy || !peer->leases.amount || peer->waiting)
            continue;

        bool crowds_another =
            shortage->several_short || (shortage->short_user && shortage->short_user != peer->user);
        bool is_greedy =
            crowds_another && peer->user->used[RESOURCE_LEASES] > half && now >= peer->yields_until;
        bool is_silent = now >= peer->active_at + LEASE_TIMEOUT;
        if (!is_silent && !is_greedy && !shortage->deadlocked)
            continue;
        if (!is_silent)
            make_yield(peer, now);
        cache_request_revoke(peer->busy->client);
        daemon->revocations++;
    }
    return daemon->revocations > before;
}

uint64_t leases_check(Daemon *daemon, uint64_t now) {
    bool lacks_room = cache_needs(daemon->cache).room;
    Shortage shortage = {0};

    if (!lacks_room && TAILQ_EMPTY(&daemon->waiting))
        return NEVER;
    if (now < daemon->leases_checked_at + CHECK_INTERVAL)
        return daemon->leases_checked_at + CHECK_INTERVAL;

    daemon->leases_checked_at = now;
    for (Peer *peer = TAILQ_FIRST(&daemon->peers), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, link);
        survey(peer, now, &shortage);
    }
    return lacks_room && revoke_leases(daemon, now, &shortage) ? now : now + CHECK_INTERVAL;
}
