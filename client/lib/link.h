/* A client's connection to the daemon, which may come and go.
 *
 *     DOWN --connect--> GREETING --Welcome--> UP <--late answer / timeout--> STALLED
 *
 * A failure in any state leads to BROKEN. Only link_maintain() goes on from there to DOWN, because that
 * unmaps the arena, which must wait until no slice is held. */
#pragma once

#include "base/clock.h"
#include "client/lib/catalog.h"
#include "client/lib/views.h"
#include "proto/channel.h"
#include "proto/messages.h"

/* How long the daemon may keep a client waiting. */
#define LINK_PATIENCE (2 * SECOND)

typedef enum { LINK_DOWN, LINK_GREETING, LINK_UP, LINK_STALLED, LINK_BROKEN } LinkState;

typedef struct {
    char *socket_path; /* NULL to look in the usual places */
    bool passive;      /* see EXPERTD_PASSIVE */
    LinkState state;
    Channel channel;
    Views views;
    unsigned serial; /* of the current connection */
    unsigned forks;  /* the process's count when it was made */
    uint64_t retry_at;
    int error; /* why it is not UP */
    char cause[512];
    uint64_t arena_uncommitted;             /* when the connection was made */
    uint64_t bytes_read, bytes_read_before; /* by the daemon: on this connection, and on earlier ones */
} Link;

/* A model as the daemon knows it. */
typedef struct {
    View directory; /* mapped while the model is registered on the current connection */
    uint32_t handle;
    uint64_t id;
} Registration;

int link_init(Link *link, const char *socket_path, bool passive);
void link_deinit(Link *link);

/* Moves toward UP, waiting at most `patience`. No slice may be held. Makes no system call while UP. */
void link_maintain(Link *link, uint64_t patience);

/* Why the link is not UP, as a failure. */
int link_failure(const Link *link);

/* Whether to queue what the daemon can do without. A stopped daemon must not make the queue grow for ever. */
static inline bool link_takes_news(const Link *link) {
    return link->state == LINK_UP && channel_unsent(&link->channel) < MIB;
}

int link_register(Link *link, const expertd_catalog *catalog, Registration *registration);
/* `idle` if the client has no request, on any model. */
void link_unregister(Link *link, Registration *registration, bool idle);

/* These never block, and their failure shows in the state. */
void link_queue(Link *link, const Wire__ToDaemon *message);
void link_flush(Link *link);

/* Sends the queue, which ends with a waiting Progress, and waits for the Ready. */
int link_await_ready(Link *link);
