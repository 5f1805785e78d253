/* The messages with which expertctl looks after models and the arena. Those that name many experts are tasks:
 * a worker does what needs no cache, and the rest is done in steps. */
#pragma once

#include "daemon/peer/peer.h"

/* Answers the peer's `message`, perhaps with a Refusal. It fails for a message that is none of these. */
int commands_dispatch(Peer *peer);

/* Tells how each expert of a model is used, and whether it is in the arena. */

/* Answers the peer's `message`, which is a GetUsage, through its task. */
int on_get_usage(Peer *peer);
