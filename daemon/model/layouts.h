/* Keeps one copy of each layout. Workers do the comparing, so the event loop can tell whether two catalogs of
 * millions of slices are the same from two pointers. A hash would not do: a forged one could give a client
 * another catalog's bytes. */
#pragma once

#include "cache/cache.h"

/* Takes the arrays out of `draft`, and returns a reference. It is for workers. NULL when out of memory. */
const Layout *layouts_intern(Layout *draft);
/* It is for the event loop. */
void layouts_unref(const Layout *layout);
