/* The event loop and all that it owns. Handlers only change state; after each of them, one place starts
 * the reads and sends the answers that have become possible. */
#pragma once

#include "daemon/io/reader.h"
#include "daemon/listener.h"
#include "daemon/memory/arena.h"
#include "daemon/peer.h"
#include "daemon/schedule.h"
#include "daemon/settings.h"

struct Server {
    const Origin *origin;
    Settings settings;
    uint64_t default_budget;

    sd_event *loop;
    Listener listener;
    sd_event_source *accepting, *alarm;
    Arena arena;
    Cache cache;
    Reader reader;
    Schedule schedule;
    TAILQ_HEAD(, Peer) peers, waiting, subscribers;
    uint64_t last_peer_id;

    uint64_t started_at, last_departure;
    uint64_t alarm_at, tick_at, save_at; /* UINT64_MAX when not due */
    bool stopping;

    Wire__Counters counters;
    uint64_t revocations;
};

/* Serves until SIGTERM, SIGINT or the idle limit. */
int server_run(const Origin *origin);

/* The pieces of that. `origin` is set, and the rest zeroed. A turn returns 1 if it handled an event. */
int server_start(Server *server);
int server_turn(Server *server, uint64_t timeout_microseconds);

/* These change nothing if they fail. */
int server_resize(Server *server, uint64_t budget);
int server_reload(Server *server);
