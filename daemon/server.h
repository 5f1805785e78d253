/* The event loop: its start, its turns, its clocks and its end. */
#pragma once

#include "daemon/core/daemon.h"
#include "daemon/listener.h"

typedef struct {
    Daemon daemon;
    pthread_mutex_t state_lock; /* The loop holds it, except while it waits for events. */
    atomic_bool is_waiting;     /* It is cleared before the loop locks, so that no borrower can starve it. */
    Listener listener;
    sd_event_source *accepting, *alarm;
    uint64_t alarm_at, accept_at, save_at, inspect_at; /* NEVER when not due */
    uint64_t warned_at;                                /* of a lack of descriptors */
    uint64_t processor_ns; /* that the loop had used by the end of the last turn */
    bool has_work;         /* the next turn must not wait for an event */
} Server;

/* Serves until SIGTERM, SIGINT or the idle limit. It fails only if it cannot start, and may end the process.
 */
int server_run(const Origin *origin);

/* These are the pieces of that. `server` is zeroed. A turn returns 1 if it handled an event. */
int server_start(Server *server, const Origin *origin);
int server_turn(Server *server, uint64_t timeout_microseconds);
