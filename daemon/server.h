/* The event loop: its start, its turns, its clocks and its end.
 *
 * Handlers only change state. The reads and answers that become possible are started after them, in one
 * place. A turn is short: whatever may stall or is long goes to a worker, or is done in steps.
 *
 * The loop's thread holds `state_lock` except while it waits for events. A device's thread may then take
 * it and end reads in the loop's place. It never waits for the lock: if the loop is at work, it hands them
 * over. */
#pragma once

#include "daemon/core/daemon.h"
#include "daemon/listener.h"

typedef struct {
    Daemon daemon;
    pthread_mutex_t state_lock;
    atomic_bool is_waiting; /* It is cleared before the loop locks, so that no borrower can starve it. */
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

/* These are the parts of that. `server` is zeroed. A turn returns 1 if it handled an event. */
int server_start(Server *server, const Origin *origin);
int server_turn(Server *server, uint64_t timeout_microseconds);
