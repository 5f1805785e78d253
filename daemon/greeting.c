#include "daemon/greeting.h"

#include <errno.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "daemon/privacy.h"

/* A review looks at paths, and a scrub waits for the reads that are under way. A device may have hung. */
#define REVIEW_TIMEOUT SECOND
#define SCRUB_TIMEOUT (10 * SECOND)

static bool takes_arena(const Peer *peer) {
    return !peer->observer && !peer->message->hello->passive;
}

static bool has_clients(const Daemon *daemon, const User *user) {
    const Peer *peer;

    TAILQ_FOREACH (peer, &daemon->peers, link)
        if (peer->user == user && peer->latest)
            return true;
    return false;
}

static int send_welcome(Peer *peer) {
    Daemon *daemon = peer->daemon;
    CacheStats cache = cache_stats(daemon->cache);
    Wire__Welcome welcome = WIRE__WELCOME__INIT;

    welcome.version = MIN(peer->message->hello->version, PROTOCOL_VERSION);
    welcome.arena_bytes = daemon->arena.memory.size;
    welcome.committed_bytes = daemon->arena.committed;
    welcome.budget_bytes = cache.budget;
    welcome.target_bytes = cache.target;
    welcome.min_bytes = MIN(daemon->least, cache.target);
    welcome.auto_size = daemon->target == ARENA_AUTO;
    welcome.automatic = daemon->origin->is_automatic;
    welcome.takes_prefetch = welcome.takes_mirrors = true;
    welcome.turned_away = peer->user->was_turned_away;
    welcome.has_clients = has_clients(daemon, peer->user);
    /* A program that has just started may have taken much since the last look. */
    if (!peer->observer)
        memory_watch_rouse(&daemon->memory);

    int r = takes_arena(peer) ? channel_attach(&peer->channel, daemon->arena.memory.fd) : 0;
    return r < 0 ? r : peer_answer(peer, TO_CLIENT(WELCOME, welcome, &welcome));
}

static int await_scrub(Peer *peer, int result) {
    peer->user->awaits_scrub &= cache_is_scrubbing(peer->daemon->cache);
    if (!peer->user->awaits_scrub || !takes_arena(peer))
        return send_welcome(peer);
    if (peer->failed || now_ns() > peer->greeted_at + SCRUB_TIMEOUT)
        return fail(EPERM, "a stalled read keeps another user's private model in the shared arena");
    return peer_defer(peer, NULL, await_scrub);
}

static int await_review(Peer *peer, int result) {
    if (privacy_is_newcomer(peer) && privacy_is_reviewing(&peer->daemon->models) &&
        now_ns() < peer->greeted_at + REVIEW_TIMEOUT)
        return peer_defer(peer, NULL, await_review);

    int r = privacy_admit_peer(peer, takes_arena(peer));
    return r < 0 ? r : await_scrub(peer, 0);
}

int greeting_begin(Peer *peer) {
    const Wire__Hello *hello = peer->message->hello;

    if (!hello->version)
        return fail(EPROTONOSUPPORT, "there is no protocol version 0");
    peer->greeted = true;
    peer->greeted_at = now_ns();
    peer->observer = hello->observer;
    text_copy_plain(peer->program, sizeof(peer->program), hello->program);
    if (peer->observer)
        return send_welcome(peer);
    if (privacy_is_newcomer(peer))
        privacy_review(&peer->daemon->models);
    return await_review(peer, 0);
}
