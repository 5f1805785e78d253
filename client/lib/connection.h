/* A client's connection to the daemon, which may come and go. The client owns it, and one thread uses it at a
 * time. The daemon only adds speed, so every wait for it has a timeout.
 *
 *     DOWN --connect--> GREETING --Welcome--> UP --timeout--> STALLED --late answer, and a pause--> UP
 *
 * A failure in any state leads to BROKEN. Only connection_maintain() goes on from there to DOWN, because that
 * unmaps the arena, which must wait until no slice is held.
 *
 * The answers that may be outstanding are Readies, and the answer to a catalog. One that comes after its
 * timeout is still taken, so a slow daemon is never a reason to connect again. */
#pragma once

#include "client/lib/catalog_messages.h"
#include "client/lib/mappings.h"
#include "proto/messages.h"

typedef enum {
    CONNECTION_DOWN,
    CONNECTION_GREETING,
    CONNECTION_UP,
    CONNECTION_STALLED,
    CONNECTION_BROKEN
} ConnectionState;

/* A model as the daemon knows it. */
typedef struct {
    Mapping directory; /* It is mapped while the model is registered on the current connection. */
    uint32_t handle;
    uint64_t id;
    uint64_t version;       /* of the files, when they were sent */
    uint64_t n_directories; /* that it has had */
    unsigned refused_on;    /* The serial of the connection on which the daemon refused the model. */
    int refusal;            /* The negative errno that it gave. */
} Registration;

typedef struct {
    char *socket_path; /* NULL to look in the usual places. */
    unsigned flags;    /* These are expertd_connect()'s. */
    ConnectionState state;
    int error; /* This and `cause` say why the state is not UP. */
    char cause[512];
    Descriptor socket;
    unsigned checked_at; /* The descriptor_epoch() at which the socket was last checked. */
    Channel channel;     /* It borrows the socket's number. */
    Mappings mappings;
    uint64_t arena_size, arena_limit; /* From the last Welcome. */
    bool needs_arena;
    bool is_moving;            /* It has been turned away, and will connect to the user's own daemon. */
    char deferred_notice[640]; /* It waits until the client has had the chance to set its handler. */
    unsigned serial;           /* It counts the attempts to connect. */

    unsigned awaits_ready, awaits_model; /* so many of them */
    Registration *opening; /* The awaited model, or NULL if it was closed before the answer came. */
    size_t opening_slices;
    bool replaces_handle; /* The answer is then the time to close `old_handle`. */
    uint32_t old_handle;

    uint64_t retry_at, retry_interval; /* These pace the attempts to connect. */
    uint64_t paused_until, pause;      /* These keep the client from asking a daemon that often stalls. */
    uint64_t spins_from;               /* Until then the client sleeps as soon as it has to wait. */

    uint64_t bytes_read, bytes_read_before; /* By the daemon, on this connection and on earlier ones. */

    void (*notice_handler)(const char *text, void *userdata);
    void *notice_userdata;
    bool has_missed_mirror;
} Connection;

int connection_init(Connection *connection, const char *socket_path, unsigned flags);
void connection_deinit(Connection *connection);

/* Moves toward UP, waiting at most `timeout`, and takes late answers. No slice may be held. It makes no
 * system call while the state is UP and no answer is outstanding. */
void connection_maintain(Connection *connection, uint64_t timeout);

/* Has a passive client connect again, to be given the arena. No slice may be held. */
void connection_need_arena(Connection *connection);

/* Breaks the connection if the host has closed its socket, or if this process is a forked child. Whatever
 * waits for the daemon does this too. The hit path does it only after descriptor_epoch() has changed. */
void connection_check_socket(Connection *connection);

/* Gives the user one line. */
void connection_notify(const Connection *connection, const char *text);

/* Why the connection is not UP, as a failure. */
int connection_failure(const Connection *connection);

/* Whether to queue what the daemon can do without. A stopped daemon must not make the queue grow for ever. */
static inline bool connection_keeps_up(const Connection *connection) {
    return connection->state == CONNECTION_UP && channel_unsent(&connection->channel) < MIB;
}

/* After -ETIMEDOUT the answer may still come, and connection_maintain() then completes the registration.
 * A model that is registered already gets a new handle. The old one is closed only afterwards, so that the
 * daemon keeps the model and its pins. */
int connection_register(Connection *connection, const expertd_catalog *catalog, Registration *registration,
                        uint64_t version, uint64_t timeout);
/* `idle` says that the client has no request, on any model. */
void connection_unregister(Connection *connection, Registration *registration, bool idle);

/* These never block, and their failure shows in the state. */
void connection_queue(Connection *connection, const Wire__ToDaemon *message);
void connection_flush(Connection *connection);

/* Sends the queue, which ends with a waiting Progress, and waits for the Ready. Returns 1 if the daemon has
 * leased a slice, or 0 if it is still reading and should be asked again. */
int connection_await_ready(Connection *connection);
/* Only a Ready tells how much was read, and brings notices. This asks for one, unless one is on its way. The
 * client must have no request. */
void connection_ask_for_ready(Connection *connection);

/* The first part of any wait for the daemon, for as long as spinning beats sleeping. Returns whether
 * `has_come` became true. If not, the caller should sleep. */
bool connection_spin(Connection *connection, bool (*has_come)(const void *userdata), const void *userdata);
