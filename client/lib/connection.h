/* A client's connection to the daemon, which may come and go.
 *
 *     DOWN --connect--> GREETING --Welcome--> UP <--late answer / timeout--> STALLED
 *
 * A failure in any state leads to BROKEN. Only connection_maintain() goes on from there to DOWN, because that
 * unmaps the arena, which must wait until no slice is held. */
#pragma once

#include "base/clock.h"
#include "client/lib/catalog.h"
#include "client/lib/mappings.h"
#include "proto/channel.h"
#include "proto/messages.h"

/* How long the daemon may keep a client waiting. */
#define ANSWER_TIMEOUT (2 * SECOND)

typedef enum {
    CONNECTION_DOWN,
    CONNECTION_GREETING,
    CONNECTION_UP,
    CONNECTION_STALLED,
    CONNECTION_BROKEN
} ConnectionState;

typedef struct {
    char *socket_path; /* NULL to look in the usual places */
    bool passive;      /* see EXPERTD_PASSIVE */
    ConnectionState state;
    Channel channel;
    Mappings mappings;
    unsigned serial; /* of the current connection */
    unsigned forks;  /* the process's count when it was made */
    uint64_t retry_at;
    int error; /* why it is not UP */
    char cause[512];
    uint64_t arena_uncommitted;             /* when the connection was made */
    uint64_t bytes_read, bytes_read_before; /* by the daemon: on this connection, and on earlier ones */
} Connection;

/* A model as the daemon knows it. */
typedef struct {
    Mapping directory; /* mapped while the model is registered on the current connection */
    uint32_t handle;
    uint64_t id;
} Registration;

int connection_init(Connection *connection, const char *socket_path, bool passive);
void connection_deinit(Connection *connection);

/* Moves toward UP, waiting at most `timeout`. No slice may be held. Makes no system call while UP. */
void connection_maintain(Connection *connection, uint64_t timeout);

/* Why the connection is not UP, as a failure. */
int connection_failure(const Connection *connection);

/* Whether to queue what the daemon can do without. A stopped daemon must not make the queue grow for ever. */
static inline bool connection_takes_news(const Connection *connection) {
    return connection->state == CONNECTION_UP && channel_unsent(&connection->channel) < MIB;
}

int connection_register(Connection *connection, const expertd_catalog *catalog, Registration *registration);
/* `idle` if the client has no request, on any model. */
void connection_unregister(Connection *connection, Registration *registration, bool idle);

/* These never block, and their failure shows in the state. */
void connection_queue(Connection *connection, const Wire__ToDaemon *message);
void connection_flush(Connection *connection);

/* Sends the queue, which ends with a waiting Progress, and waits for the Ready. */
int connection_await_ready(Connection *connection);
