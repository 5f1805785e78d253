/* A peer's steps, and its one request. A peer learns in one of two ways that its slices have come:
 *
 * 1. It watches the directory, and sends nothing more. Its request is then leased whole. The directory's
 *    news wakes it when a slice has come, and tells of a setback when the cache has broken the request up.
 * 2. It waits, with a Progress that is owed a Ready. While its device works it hears from the daemon every
 *    second, so it can tell a slow disk from a dead daemon.
 *
 * Leases are revoked only when a read lacks room, and then from
 *
 * 1. a client that has been silent for LEASE_TIMEOUT;
 * 2. the clients of a user who holds over half of the unpinned arena while another user lacks room;
 * 3. every client that is not waiting itself, once one has starved for as long with no read begun for
 *    anyone.
 *
 * In the last two cases the client could take its leases straight back, so it also yields for a while. */
#pragma once

#include "daemon/peer/peer.h"

int request_step(Peer *peer, const Wire__Step *message);
int request_prefetch(Peer *peer, const Wire__Prefetch *message);
int request_progress(Peer *peer, const Wire__Progress *progress);
void request_end(Peer *peer);
/* Queues the Ready that a waiting peer is owed. `pending` tells it to wait again. */
int request_send_ready(Peer *peer, bool pending);

void requests_wake_watchers(Daemon *daemon);
/* Sends Ready to those that have something to do. */
void requests_answer_waiting(Daemon *daemon);
/* Whether that would send anything. */
bool requests_owe_answer(const Daemon *daemon);
/* Revokes leases, and tells slow devices' clients to wait on. Returns when it is next due. */
uint64_t requests_check_leases(Daemon *daemon, uint64_t now);
