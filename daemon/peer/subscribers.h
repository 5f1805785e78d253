/* Peers that are told of routing decisions, as `expertctl trace` asks to be. A user sees their own
 * clients', and an administrator everyone's. One that does not keep up is dropped, so it never holds a
 * client up. */
#pragma once

#include "daemon/peer/peer.h"

int subscribers_add(Peer *peer);
/* Queues a decision of `source` for those who may see it. */
void subscribers_tell(const Peer *source, const Handle *handle, const Step *step);
/* Sends what is queued, and drops those that do not keep up. */
void subscribers_feed(Daemon *daemon);
