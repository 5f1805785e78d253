/* Decides who gets the arena and which models get into it, so that no user can read a model that the file
 * system would deny them.
 *
 * Whoever has had the arena's descriptor can read all of it, for good. Root and the daemon's own uid could
 * do that anyway, and everyone else is an ordinary user. A catalog declares who can open its files. The
 * rules are:
 *
 * 1. Each ordinary user who has been given the arena can open every model that is in it.
 * 2. So a newcomer is turned away while a model that they cannot open has a client or a pin. Other such
 *    models are dropped, and since evicted slices leave their bytes behind, the newcomer waits for a
 *    scrub.
 * 3. A model is turned away unless all who have the arena can open it. So must the users of the private
 *    models that are in use, or neither side could ever have the arena.
 *
 * Whoever is turned away gets EPERM, and uses a daemon of their own. */
#pragma once

#include "daemon/peer/peer.h"

/* Answers the peer's Hello by rule 2, with the arena if the peer needs it. */
int admission_greet(Peer *peer);
/* Applies rule 3 to the peer's upload, and leaves in it only those readers who can be believed. */
int admission_check_upload(Peer *peer);

bool admission_may_read(const Peer *peer, const ModelRecord *model);
/* Fails with -EACCES unless admission_may_read(). */
int admission_check_model(const Peer *peer, const ModelRecord *model);
