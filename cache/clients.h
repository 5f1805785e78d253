/* The slices that a client expects to need next: a layer of a long prompt, or guesses at a router's choice.
 *
 * 1. They are not held. Their chance is added to their worth, so the cheapest slices go before them.
 * 2. One is read only in place of slices that are worth less than its chance, and only once.
 * 3. It all ends with the client's next step in that group, and the policy never hears of it. */
#pragma once

#include "cache/requests.h"

/* The first slice that needs a read from the owner's device. */
WantedRead prefetch_next_read(ReadOwner *owner);
/* Gives the wanted's slice a block. If evicting makes no room, the rest of the prefetch is given up. */
bool prefetch_place(ReadOwner *owner, const WantedRead *wanted, bool may_evict);

/* Ends the client's prefetch. `step`, unless NULL, is the decision that it was meant to foresee. */
void prefetch_end(CacheClient *client, const Step *step);
/* Ends those of clients that have fallen silent while others went on. */
void prefetches_expire(Cache *cache);
