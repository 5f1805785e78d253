/* The daemon's state, its settings and the size of its arena. The event loop owns it, except that a
 * device's thread may borrow it while the loop waits for events (server.h).
 *
 * A miss, from end to end:
 *
 * 1. The client finds a slice absent in the model's directory. It sends one Step for the whole layer,
 *    computes all that it can, and then watches the directory.
 * 2. peer/turns.c unpacks the Step, and peer/requests.c makes it a request of the cache, which leases its
 *    slices.
 * 3. After every event, scheduler.c asks the cache what to read. The cache picks a client for each device
 *    that has room (cache/order.c), evicts the cheapest slices to make a block (cache/store.c), and
 *    returns a piece.
 * 4. The device's thread reads the piece straight into the arena (io/device.c).
 * 5. That thread reports it to the cache, which publishes the slice in the directory after its last piece.
 *    peer/requests.c wakes the client, in case it sleeps.
 * 6. The client computes with the slice, and checks that its generation has not changed.
 *
 * The arena is measured in these ways, of which users meet the first two:
 *
 *     limit      What the user allowed: Arena=, or the memory limit if that is auto.
 *     size       What it has now: the machine's spare memory, kept between ArenaMin= and the limit.
 *     committed  The part with pages behind it. It falls with the size at once, and rises only on need.
 *     span       The memfd's length, ArenaMax=. It bounds the limit for as long as the daemon runs. */
#pragma once

#include "daemon/core/settings.h"
#include "daemon/memory/monitor.h"
#include "daemon/model/models.h"

#define NEVER UINT64_MAX

typedef struct Peer Peer;
typedef TAILQ_HEAD(, Peer) PeerList;

typedef struct {
    uint64_t uring, pool, buffered; /* slices, by the way that their first piece was read */
    uint64_t failed;
} ReadCounts;

typedef struct {
    const Origin *origin;
    Settings settings;
    uint64_t arena_limit, arena_least; /* as the settings or the last resize have them */
    bool pins_gave_way;
    bool stopping;

    sd_event *loop;
    Arena arena;
    MemoryMonitor memory;
    Cache *cache;
    Models models;

    PeerList peers;
    PeerList backlog;  /* those with work left over from an earlier turn */
    PeerList waiting;  /* those that are owed a Ready */
    PeerList watching; /* those that watch a directory instead */
    PeerList subscribers;
    uint64_t last_peer_id;

    uint64_t started_at, last_departure;
    uint64_t leases_checked_at;

    Wire__Counters counters;
    ReadCounts reads;
    uint64_t revocations, longest_turn_ns;
    uint64_t processor_ns; /* that the process had used at the last Report */
} Daemon;

/* The cache and the event loop must exist. */
int daemon_start_sizing(Daemon *daemon);
/* Sets the limit, which may be ARENA_AUTO, and the least size. If it fails, nothing changes. */
int daemon_resize(Daemon *daemon, uint64_t limit, uint64_t least);
/* Its `limited_by` is "Arena", "ArenaMax", "ArenaMin", or the name of a memory limit. */
MemoryReport daemon_size_reason(Daemon *daemon);
/* Logs it if pins have begun or ceased to give way. */
void daemon_log_pins(Daemon *daemon);

/* Reads the configuration file again. It may stall, so it is for workers. */
int daemon_read_settings(const Daemon *daemon, Settings *ret);
/* Takes the result of that, applies all of the settings or none, and logs the outcome. */
int daemon_adopt_settings(Daemon *daemon, int result, const Settings *new);
/* Does both, with nobody waiting for the result. */
void daemon_reload(Daemon *daemon);

/* Tells systemd how the daemon is doing. */
void daemon_tell_status(const Daemon *daemon);
