/* The messages with which expertctl looks after models and the arena. */
#pragma once

#include "daemon/peer.h"

/* Queues the answer, which may be a Refusal. Fails only for a message that is none of these. */
int admin_dispatch(Peer *peer, const Wire__ToDaemon *message);

/* Passes a routing decision on to the subscribers who may see it. */
void admin_broadcast(const Handle *handle, const Step *step);
