/* A client: one use of one model, which its caller owns. Its decisions feed its own policy, and it has at
 * most one request (requests.h) and one prefetch.
 *
 * A prefetch is the slices that the client expects to need next: a layer of a long prompt, or guesses at a
 * router's choice.
 *
 * 1. They are not held. Their chance is added to their worth, so the cheapest slices go before them.
 * 2. One is read only in place of slices that are worth less than its chance, and only once.
 * 3. It all ends with the client's next step in that group, and reads that have not begun by then are
 *    dropped. The policy never hears of it, so a wrong guess is the next slice to be evicted. */
#pragma once

#include "cache/requests.h"

/* The first slice that needs a read from the owner's device. */
WantedRead prefetch_next_read(ReadOwner *owner);
/* Gives the wanted slice a block. If evicting makes no room, the rest of the prefetch is given up. */
bool prefetch_place(ReadOwner *owner, const WantedRead *wanted, bool may_evict);
