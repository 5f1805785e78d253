#include "daemon/peer/requests.h"

#include <errno.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "daemon/core/mapped.h"
#include "daemon/peer/stats.h"
#include "daemon/peer/subscribers.h"

/* These are well below the 2 s after which a waiting client gives up on the daemon. */
#define LEASE_TIMEOUT (700 * MILLISECOND)
#define PENDING_INTERVAL SECOND
#define CHECK_INTERVAL (PENDING_INTERVAL / 10)
/* After this the room may never come, and the client does better to read the slice itself. */
#define STARVATION_TIMEOUT (5 * SECOND)
/* A yield outlasts the wait that it ends. It doubles for a repeat, but a client is let off in the end. */
#define SHORTEST_YIELD (2 * SECOND)
#define LONGEST_YIELD (64 * SECOND)

int request_send_ready(Peer *peer, bool pending) {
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

static void apply_yielding(const Peer *peer, const Handle *handle) {
    cache_client_set_yielding(handle->client, peer->active_at < peer->yields_until);
}

static bool is_ready(const Peer *peer) {
    return !peer->busy || cache_request_is_ready(peer->busy->client);
}

bool requests_owe_answer(const Daemon *daemon) {
    const Peer *peer;

    TAILQ_FOREACH (peer, &daemon->waiting, waiting_link)
        if (is_ready(peer))
            return true;
    return false;
}

void requests_answer_waiting(Daemon *daemon) {
    for (Peer *peer = TAILQ_FIRST(&daemon->waiting), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, waiting_link);
        if (is_ready(peer))
            peer_conclude(peer, request_send_ready(peer, false));
    }
}

/* What one look at every request finds. */
typedef struct {
    const User *short_user; /* one that lacks room */
    bool several_short;
    bool deadlocked; /* a client has starved for long, and nobody has been served meanwhile */
} RoomShortage;

static void survey(Peer *peer, uint64_t now, RoomShortage *shortage) {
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
        peer_conclude(peer, request_send_ready(peer, true));
}

static void make_yield(Peer *peer, uint64_t now) {
    if (now >= peer->yields_until) {
        bool is_repeat = peer->yields_until && now < peer->yields_until + LONGEST_YIELD;

        peer->yield_time = is_repeat ? MIN(2 * peer->yield_time, LONGEST_YIELD) : SHORTEST_YIELD;
        peer->yields_until = now + peer->yield_time;
    }
    cache_client_set_yielding(peer->busy->client, true);
}

static bool revoke_leases(Daemon *daemon, uint64_t now, const RoomShortage *shortage) {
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

uint64_t requests_check_leases(Daemon *daemon, uint64_t now) {
    bool lacks_room = cache_needs(daemon->cache).room;
    RoomShortage shortage = {0};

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

static void end_watching(Peer *peer) {
    if (peer->watching)
        TAILQ_REMOVE(&peer->daemon->watching, peer, watching_link);
    peer->watching = false;
}

void requests_wake_watchers(Daemon *daemon) {
    for (Peer *peer = TAILQ_FIRST(&daemon->watching), *next; peer; peer = next) {
        DirectoryNews *news = model_news(peer->busy->model);
        int n_awaited = cache_request_awaited(peer->busy->client);

        next = TAILQ_NEXT(peer, watching_link);
        if (n_awaited == (int64_t)peer->n_awaited)
            continue;
        peer->n_awaited = (uint32_t)n_awaited;
        if (n_awaited < 0) {
            news->setbacks++;
            end_watching(peer);
        }
        news->changes++;
        futex_wake_all(&news->changes);
    }
}

void request_end(Peer *peer) {
    end_watching(peer);
    if (peer->busy)
        cache_request_end(peer->busy->client);
    peer->busy = NULL;
}

static void count_guesses(Peer *peer, Handle *handle) {
    GuessCounts counts = cache_client_take_guesses(handle->client);

    stats_count(peer->daemon, peer, handle,
                &(Wire__Counters){.guesses_used = counts.used, .guesses_wasted = counts.wasted});
}

static void count_step(Peer *peer, Handle *handle, const Step *step, bool is_request) {
    size_t misses = 0;

    for (size_t i = 0; is_request && i < step->n_experts; i++)
        misses += cache_client_misses(handle->client, step, i);
    stats_count(peer->daemon, peer, handle,
                &(Wire__Counters){.hits = step->n_experts * step->n_parts - misses, .misses = misses});

    bool is_decision = cache_client_observe(handle->client, step);
    count_guesses(peer, handle);
    if (!is_decision)
        return;
    handle_count_decision(handle, step);
    subscribers_tell(peer, handle, step);
}

/* `handle` may be NULL. */
static int check_step(const Handle *handle, uint32_t number, const Step *step, size_t n_per_expert) {
    if (!handle || step->group >= handle->model->layout->n_groups)
        return fail(EBADF, "there is no group %u in a model with handle %u", step->group, number);

    const Group *group = &handle->model->layout->groups[step->group];
    if (!indices_are_distinct(step->experts, step->n_experts, group->n_experts) ||
        !indices_are_distinct(step->parts, step->n_parts, group->n_parts) ||
        (n_per_expert && n_per_expert != step->n_experts))
        return fail(EINVAL, "a step must name distinct experts and parts of its group");
    return 0;
}

int request_prefetch(Peer *peer, const Wire__Prefetch *message) {
    Handle *handle = peer_find_handle(peer, message->handle);
    Step step = {message->group,  1, message->experts, message->parts, NULL, message->n_experts,
                 message->n_parts};
    int r = check_step(handle, message->handle, &step, message->n_chances);

    if (r < 0)
        return r;
    if (!chances_are_valid(message->chances, message->n_chances))
        return fail(EINVAL, "a guess needs a chance above 0 and up to 1");
    apply_yielding(peer, handle);
    cache_client_prefetch(handle->client, &step, message->n_chances ? message->chances : NULL);
    count_guesses(peer, handle);
    return 0;
}

int request_step(Peer *peer, const Wire__Step *message) {
    Handle *handle = peer_find_handle(peer, message->handle);
    Step step = {
        .group = message->group,
        .n_tokens = MIN(MAX(message->n_tokens, 1), MAX_TOKENS),
        .experts = message->experts,
        .parts = message->parts,
        .uses = message->n_uses ? message->uses : NULL,
        .n_experts = message->n_experts,
        .n_parts = message->n_parts,
    };
    int r = check_step(handle, message->handle, &step, message->n_uses);

    if (r < 0)
        return r;
    peer->latest = handle;
    if (message->request)
        mapped_note_request(handle->model);
    if (!message->repeated)
        count_step(peer, handle, &step, message->request);
    if (!message->request)
        return 0;
    request_end(peer);
    apply_yielding(peer, handle);
    if (!cache_request_begin(handle->client, &step))
        return fail_no_memory();
    peer->busy = handle;
    if (message->watched) {
        cache_request_lease_whole(handle->client);
        peer->watching = true;
        peer->n_awaited = message->watched;
        TAILQ_INSERT_TAIL(&peer->daemon->watching, peer, watching_link);
    }
    return 0;
}

int request_progress(Peer *peer, const Wire__Progress *progress) {
    int r = 0;

    end_watching(peer);
    if (peer->busy) {
        apply_yielding(peer, peer->busy);
        r = cache_request_advance(peer->busy->client, progress->stage, progress->released,
                                  progress->n_released);
    }
    if (r == -ERANGE)
        return fail(EINVAL, "stage %u is past or does not exist", progress->stage);
    if (r < 0)
        return fail(EINVAL, "a released expert is not in the request");
    peer->waiting = progress->wait;
    if (peer->waiting)
        TAILQ_INSERT_TAIL(&peer->daemon->waiting, peer, waiting_link);
    return 0;
}
