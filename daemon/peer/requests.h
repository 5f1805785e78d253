/* Clients that wait for slices, and clients whose leases make others wait.
 *
 * A waiting client hears from the daemon every second while its device works, so it can tell a slow disk from
 * a dead daemon. Leases are revoked only when a read lacks room, and then from
 *
 * 1. a client that has been silent for 0.7 s;
 * 2. the clients of a user who holds over half of the arena while another user lacks room;
 * 3. every client that is not waiting itself, once one has starved for 0.7 s with no read begun for anyone.
 *
 * In the last two cases the client could take its leases straight back, so it also yields for a while. */
#pragma once

#include "daemon/peer/peer.h"

void begin_waiting(Peer *peer);
/* Queues the Ready that a waiting peer is owed. */
int request_end_waiting(Peer *peer);
/* Call it before the peer's request takes or renews leases. */
void apply_yielding(const Peer *peer, const Handle *handle);

/* Sends Ready to those that have something to do. */
void requests_answer_waiting(Daemon *daemon);
/* Whether that would send anything. */
bool requests_owe_answer(const Daemon *daemon);
/* Revokes leases, and tells slow devices' clients to wait on. Returns when it is next due. */
uint64_t requests_check_leases(Daemon *daemon, uint64_t now);

/* Peers that watch the directory for their slices, and send nothing more unless they are told to.
 *
 * Such a peer's request is leased whole. The directory's news wakes it when a slice has come, and tells it
 * when the cache has broken the request up, after which it is no watcher any more. */

/* Call this after the peer's request has begun, with the number of slices that the peer found absent. */
void begin_watching(Peer *peer, uint32_t n_absent);
/* This does nothing if the peer is no watcher. */
void end_watching(Peer *peer);
void requests_wake_watchers(Daemon *daemon);

void request_end(Peer *peer);
int request_prefetch(Peer *peer, const Wire__Prefetch *message);
int request_step(Peer *peer, const Wire__Step *message);
int request_progress(Peer *peer, const Wire__Progress *progress);
