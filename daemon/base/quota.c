#include "daemon/base/quota.h"

#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"

/* One user may have this part of the daemon's descriptors, so that it takes several to use them up. */
#define DESCRIPTOR_SHARE 4

/* Each limit is far above what real use needs, and far below what would harm the machine. */
static struct {
    const char *name;
    uint64_t limit;
} resources[N_RESOURCES] = {
    [RESOURCE_CONNECTIONS] = {"connections", 1024},
    [RESOURCE_SUBSCRIPTIONS] = {"subscriptions", 32},
    [RESOURCE_DESCRIPTORS] = {"open files", 65536},
    [RESOURCE_MEMORY] = {"the daemon's memory", GIB},
    [RESOURCE_STATE] = {"stored profiles and pins", 256 * MIB},
    [RESOURCE_LEASES] = {"leases", UINT64_MAX},
};

static void *users;
static uid_t own_uid;

void quota_init(uint64_t n_descriptors) {
    uint64_t *limit = &resources[RESOURCE_DESCRIPTORS].limit;

    *limit = MIN(*limit, n_descriptors / DESCRIPTOR_SHARE);
    own_uid = geteuid();
}

static int compare_users(const void *left, const void *right) {
    const User *a = left, *b = right;

    return (a->uid > b->uid) - (a->uid < b->uid);
}

User *user_get(uid_t uid) {
    User *fresh = calloc(1, sizeof(*fresh));

    if (!fresh)
        return NULL;
    fresh->uid = uid;

    User **node = tsearch(fresh, &users, compare_users), *user = node ? *node : NULL;
    if (user != fresh)
        free(fresh);
    return user;
}

static int refuse(User *user, Resource resource) {
    const char *name = resources[resource].name;
    uint64_t limit = resources[resource].limit;

    if (resource == RESOURCE_CONNECTIONS)
        return fail(EUSERS, "a user may have at most %" PRIu64 " connections", limit);
    if (resource >= RESOURCE_MEMORY)
        error_describe("user %u has used up the quota of %s of %s", user->uid, size_format(limit).text, name);
    else
        error_describe("user %u has used up the quota of %" PRIu64 " %s", user->uid, limit, name);
    if (!user->logged[resource])
        log_line(LOG_WARNING, "%s", error_text());
    user->logged[resource] = true;
    return -EDQUOT;
}

static int check_rise(User *user, Resource resource, uint64_t rise) {
    /* A daemon with a low limit on files must still be of use to its owner. */
    bool exempt = resource == RESOURCE_DESCRIPTORS && (user->uid == 0 || user->uid == own_uid);

    return exempt || user->used[resource] + rise <= resources[resource].limit ? 0 : refuse(user, resource);
}

int quota_check(User *user, Resource resource) {
    return check_rise(user, resource, 1);
}

void charge_force(Charge *charge, uint64_t amount) {
    if (charge->user)
        charge->user->used[charge->resource] += amount - charge->amount;
    charge->amount = amount;
}

int charge_set(Charge *charge, uint64_t amount) {
    int r = amount > charge->amount ? check_rise(charge->user, charge->resource, amount - charge->amount) : 0;

    if (r == 0)
        charge_force(charge, amount);
    return r;
}
