/* The event loop and all that it owns. Handlers only change state; after each of them, one place starts
 * the reads and sends the answers that have become possible. */
#pragma once

#include "daemon/arena.h"
#include "daemon/listener.h"
#include "daemon/peer.h"
#include "daemon/reader.h"
#include "daemon/settings.h"

struct Server {
    sd_event *loop;
    Listener listener;
    sd_event_source *accepting, *ticking;
    Arena arena;
    Cache cache;
    Reader reader;
    TAILQ_HEAD(, Peer) peers, waiting;

    uint64_t idle_limit; /* 0 to stay for ever */
    uint64_t started_at, last_departure;
    bool stopping;

    Wire__Counters counters;
    uint64_t revocations;
};

/* Serves until SIGTERM, SIGINT or the idle limit. */
int server_run(const Settings *settings);
