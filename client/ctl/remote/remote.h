/* expertctl's connection to the daemon. It gets no arena, and is not listed among the clients. */
#pragma once

#include "proto/exchange.h"

typedef struct {
    Channel channel;
    uint64_t arena_bytes;
} Remote;

/* remote_close() is safe after a failure too. */
int remote_open(Remote *remote);
void remote_close(Remote *remote);

/* Free the answer with wire__to_client__free_unpacked(). */
int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret);
int remote_stats(Remote *remote, Wire__ToClient **ret);
