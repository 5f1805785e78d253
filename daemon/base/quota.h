/* What each uid may make the daemon hold. A Charge lives in the object that it pays for, and is set to zero
 * when that goes. Only the event loop uses these. docs/protocol.md lists the limits.
 *
 * Each user of a shared model pays for it in full, so that nobody's charge rises when another leaves. At the
 * quota for the state directory, new pins are refused and profiles may not grow. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/macros.h"

/* A stored file, and a model or a handle, count as this much at least, which bounds their number too. */
#define SMALLEST_STATE_CHARGE (64 * KIB)
#define SMALLEST_MEMORY_CHARGE (256 * KIB)

typedef enum {
    RESOURCE_CONNECTIONS,
    RESOURCE_SUBSCRIPTIONS,
    RESOURCE_DESCRIPTORS, /* sockets, model files and models' directories, until they have been closed */
    RESOURCE_MEMORY,      /* bytes of messages in transit, handles, and open or pinned models */
    RESOURCE_STATE,       /* bytes of stored pins, and of profiles of models that the user opened first */
    RESOURCE_LEASES,      /* bytes of arena; peer/requests.c applies the limit, and only when room is short */
    N_RESOURCES
} Resource;

typedef struct {
    uid_t uid;
    uint64_t used[N_RESOURCES];
    bool logged[N_RESOURCES];
    bool was_turned_away, awaits_scrub; /* These belong to peer/admission.c. */
} User;

typedef struct {
    User *user; /* NULL if nobody pays */
    Resource resource;
    uint64_t amount;
} Charge;

/* `n_descriptors` is how many the whole daemon may open. */
void quota_init(uint64_t n_descriptors);
/* Users are never freed. NULL when out of memory. */
User *user_get(uid_t uid);

/* Fails, and changes nothing, if a rise would take the user over the quota. */
int charge_set(Charge *charge, uint64_t amount);
/* This is for what is held already, or whose size is known only afterwards. */
void charge_force(Charge *charge, uint64_t amount);
/* Fails if the user has nothing left. */
int quota_check(User *user, Resource resource);
