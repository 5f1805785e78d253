/* Peers that watch the directory for their slices, and send nothing more unless they are told to.
 *
 * Such a peer's request is leased whole. The directory's news wakes it when a slice has come, and tells it
 * when the cache has broken the request up, after which it is no watcher any more. */
#pragma once

#include "daemon/peer.h"

/* Call this after the peer's request has begun, with the number of slices that the peer found absent. */
void watchers_add(Peer *peer, uint32_t n_absent);
/* This does nothing if the peer is no watcher. */
void watchers_remove(Peer *peer);
void watchers_tell(Daemon *daemon);
