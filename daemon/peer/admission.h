/* Keeps each user from the models that the file system would deny them.
 *
 * Whoever has had the arena's descriptor can read all of it, for good. Root and the daemon's own uid could do
 * that anyway, and everyone else is an ordinary user. The rules are:
 *
 * 1. Each ordinary user who has been given the arena can open every model that is in it.
 * 2. So a newcomer is turned away while a model that they cannot open has a client or a pin. Other such
 * models are dropped, and the arena is scrubbed before the newcomer gets it.
 * 3. A model is turned away unless all who have the arena can open it. So must the users of the private
 * models that are in use, or neither side could ever have the arena.
 *
 * Whoever is turned away gets EPERM, and uses a daemon of their own. */
#pragma once

#include "daemon/peer/peer.h"

/* Whether the peer's user is ordinary, and has not been given the arena. */
bool is_newcomer(const Peer *peer);
/* Has workers look again at who can open each model, since one may have been made private after its opening.
 */
void review_models(Models *models);
bool is_reviewing(const Models *models);

/* Applies rule 2 to a peer that has said Hello. With `takes_arena`, its user has the arena from then on, but
 * must not be sent it while cache_is_scrubbing() and `awaits_scrub`. */
int admit_peer(Peer *peer, bool takes_arena);
/* Applies rule 3 to the peer's upload, and leaves in it only those readers who can be believed. */
int admission_check_upload(Peer *peer);

bool admission_may_read(const Peer *peer, const ModelRecord *model);
/* Fails with -EACCES unless admission_may_read(). */
int admission_check_model(const Peer *peer, const ModelRecord *model);

/* Answers a Hello, with the arena if the peer needs it and may have it. */

int admission_greet(Peer *peer);
