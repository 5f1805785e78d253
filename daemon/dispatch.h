/* What each message from a peer means. */
#pragma once

#include "daemon/peer.h"
#include "proto/messages.h"

/* A failure is a breach of the protocol. */
int dispatch(Peer *peer, const Wire__ToDaemon *message);

/* Queues the Ready that a waiting peer is owed. */
int dispatch_ready(Peer *peer);
