#pragma once

#include "daemon/io/reader.h"
#include "daemon/peer.h"

/* Adds to the counters of the daemon, the peer and, unless `handle` is NULL, the model. */
void stats_count(Peer *peer, Handle *handle, const Wire__Counters *increase);

int stats_answer(Peer *asker);
/* A ReadTimed, of the Server. */
void stats_time_read(void *userdata, ReadOwner owner, uint64_t read_ns, uint64_t disk_ns, bool failed);
