/* What each message from a peer means. */
#pragma once

#include "daemon/peer.h"

/* Handles the peer's `message`. A failure is a breach of the protocol. */
int dispatch(Peer *peer);
