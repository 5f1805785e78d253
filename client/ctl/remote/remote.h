/* expertctl's connection to the daemon. It gets no arena, and is not listed among the clients. */
#pragma once

#include <sys/types.h>

#include "proto/exchange.h"

typedef struct {
    Channel channel;
    pid_t pid; /* the daemon's; 0 if it is in another PID namespace */
    uint64_t target_bytes, min_bytes;
    bool target_is_auto, is_automatic;
    bool is_turned_away, has_clients; /* These are about this user. */
} Remote;

/* Opens the daemon that a new client would try first. remote_close() is safe after a failure too. After
 * -EPROTONOSUPPORT the connection is open, to a daemon of an older release. */
int remote_open_first(Remote *remote);
/* The same, but if a private model has sent all of this user's clients to a daemon of their own, that is
 * chosen. */
int remote_open(Remote *remote);
bool remote_has_own_daemon(void);
/* From now on this process, and those that it starts, use the user's own daemon. */
void remote_choose_own_daemon(void);
void remote_close(Remote *remote);

/* Free the answer with wire__to_client__free_unpacked(). */
int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret);
int remote_stats(Remote *remote, Wire__ToClient **ret);
/* The answer always has a profile. */
int remote_usage(Remote *remote, uint64_t model, bool with_sizes, Wire__ToClient **ret);
/* `target` may be ARENA_AUTO. */
int remote_resize(Remote *remote, uint64_t target);
