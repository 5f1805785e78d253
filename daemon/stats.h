#pragma once

#include "daemon/peer.h"

/* Adds to the counters of the daemon, the peer and, unless `handle` is NULL, the model. */
void stats_count(Peer *peer, Handle *handle, const Wire__Counters *increase);

int stats_answer(Peer *asker);
