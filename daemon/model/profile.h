/* How often each expert of a model was chosen. The event loop counts while workers read or replace the whole,
 * so each count is atomic by itself. A decision that coincides with a replacement may be lost. */
#pragma once

#include <stdatomic.h>

#include "daemon/model/fingerprint.h"
#include "proto/bounds.h"
#include "proto/expertd.pb-c.h"

typedef struct {
    Fingerprint fingerprint;
    char name[MAX_NAME_BYTES];
    Group *groups;
    size_t n_groups, n_experts;
    _Atomic uint64_t *hits, *misses; /* by expert, in tokens */
    _Atomic uint64_t *tokens;        /* by group */
} Profile;

/* It is one allocation, for free(). NULL when out of memory. */
Profile *profile_new(const Layout *layout, const Fingerprint *fingerprint, const char *name);

static inline void profile_add(_Atomic uint64_t *count, uint64_t n) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + n, memory_order_relaxed);
}

/* These two visit every expert, so they are for workers. */

/* A copy of the counts, for free(). NULL when out of memory. */
Wire__Profile *profile_describe(Profile *profile);
/* -EBADMSG if the message is of another model. */
int profile_replace(Profile *profile, const Wire__Profile *message);
