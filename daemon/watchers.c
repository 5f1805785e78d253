#include "daemon/watchers.h"

#include "base/system.h"

void watchers_add(Peer *peer, uint32_t n_absent) {
    cache_request_lease_whole(peer->busy->client);
    peer->watching = true;
    peer->n_awaited = n_absent;
    TAILQ_INSERT_TAIL(&peer->daemon->watching, peer, watching_link);
}

void watchers_remove(Peer *peer) {
    if (peer->watching)
        TAILQ_REMOVE(&peer->daemon->watching, peer, watching_link);
    peer->watching = false;
}

void watchers_tell(Daemon *daemon) {
    for (Peer *peer = TAILQ_FIRST(&daemon->watching), *next; peer; peer = next) {
        DirectoryNews *news = model_news(peer->busy->model);
        int n_awaited = cache_request_awaited(peer->busy->client);

        next = TAILQ_NEXT(peer, watching_link);
        if (n_awaited == (int64_t)peer->n_awaited)
            continue;
        peer->n_awaited = (uint32_t)n_awaited;
        if (n_awaited < 0) {
            news->setbacks++;
            watchers_remove(peer);
        }
        news->changes++;
        futex_wake_all(&news->changes);
    }
}
