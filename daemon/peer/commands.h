/* The messages with which expertctl inspects and steers models and the arena. Those that cover many
 * experts become the peer's task: a worker does what needs no cache, and the rest is done in steps. */
#pragma once

#include "daemon/peer/peer.h"

/* Answers the peer's `message`, perhaps with a Refusal. It fails for a message that is none of these. */
int commands_dispatch(Peer *peer);
