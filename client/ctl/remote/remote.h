/* expertctl's connection to the daemon. It gets no arena, and is not listed among the clients. */
#pragma once

#include <sys/types.h>

#include "proto/exchange.h"

typedef struct {
    Channel channel;
    pid_t pid; /* the daemon's; 0 if it is in another PID namespace */
    uint64_t target_bytes, min_bytes;
    bool target_is_auto, is_automatic;
} Remote;

/* remote_close() is safe after a failure too. */
int remote_open(Remote *remote);
void remote_close(Remote *remote);

/* Free the answer with wire__to_client__free_unpacked(). */
int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret);
int remote_stats(Remote *remote, Wire__ToClient **ret);
/* The answer always has a profile. */
int remote_usage(Remote *remote, uint64_t model, bool with_sizes, Wire__ToClient **ret);
/* `target` may be ARENA_AUTO. */
int remote_resize(Remote *remote, uint64_t target);
