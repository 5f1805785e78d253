/* Tells how each expert of a model is used, and whether it is in the arena. */
#pragma once

#include "daemon/peer.h"

/* Answers the peer's `message`, which is a GetUsage, through its task. */
int usage_answer(Peer *peer);
