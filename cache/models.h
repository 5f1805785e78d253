/* Models: their layouts, their creation and removal, their pins, their priors and their files' versions.
 * The caller owns a model until it removes it, and the cache from then on. A call only notes what is
 * wanted, and models_work() carries it out in steps. */
#pragma once

#include "cache/objects.h"

/* Takes over the policy of a client that has left. */
void model_absorb(Model *model, Policy *departed);
void models_work(Cache *cache);
/* Works out the largest block, and how much room the arena has for pins. */
void models_weigh(Cache *cache);
