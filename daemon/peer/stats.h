/* The counters of the daemon, of each peer and of each model, and the answer to GetStats. An answer shows
 * only what its asker may know.
 *
 * A new counter needs a field in Counters (proto/expertd.proto), and a call of stats_count() where it
 * rises. */
#pragma once

#include "daemon/peer/peer.h"

/* Adds to the counters of the daemon, the peer and the handle's model. The last two may be NULL or gone. */
void stats_count(Daemon *daemon, Peer *peer, const Handle *handle, const Wire__Counters *increase);
void stats_take_report(Peer *peer, const Wire__Report *report);
int stats_answer(Peer *asker);
