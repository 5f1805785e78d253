/* expertctl's connection to the daemon, and ways to find things in its answers.
 *
 * It gets no arena, and is not listed among the clients. Each question waits for its answer, so one is
 * open at a time. The protocol's `target_bytes` is the arena's limit, and its `arena_bytes` the size. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/clock.h"
#include "proto/exchange.h"
#include "proto/expertd.pb-c.h"

/* A daemon that works answers at once. The timeouts bound how long a stalled one holds a command up, and
 * are long enough for one that is only slowed by a crowded machine. */
#define REMOTE_TIMEOUT (10 * SECOND)

typedef struct {
    Channel channel;
    pid_t pid; /* the daemon's; 0 if it is in another PID namespace */
    uint64_t arena_limit, min_bytes;
    bool limit_is_auto, is_automatic;
    bool is_turned_away, has_clients; /* These are about this user. */
} Remote;

/* Opens the daemon that a new client would try first. remote_close() is safe after a failure too. After
 * -EPROTONOSUPPORT the connection is open, to a daemon of an older release. */
int remote_open_first(Remote *remote);
/* The same, but if a private model has sent all of this user's clients to a daemon of their own, that is
 * chosen. */
int remote_open(Remote *remote);
bool remote_has_own_daemon(void);
/* From now on this process, and those that it starts, use the user's own daemon. */
void remote_choose_own_daemon(void);
void remote_close(Remote *remote);

/* Free the answer with wire__to_client__free_unpacked(). */
int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret);
/* Asks for something whose only answer is that it is done. */
int remote_tell(Remote *remote, const Wire__ToDaemon *order);
int remote_stats(Remote *remote, Wire__ToClient **ret);
int remote_open_with_stats(Remote *remote, Wire__ToClient **ret);
/* The daemon announces no end of its work, so a command asks again after this pause. `pause` starts at 0 and
 * doubles, so short work is seen at once and long work is not slowed by questions. */
void remote_pause(uint64_t *pause);
/* The answer always has a profile. */
int remote_usage(Remote *remote, uint64_t model, bool with_sizes, Wire__ToClient **ret);
/* `arena_limit` may be ARENA_AUTO. */
int remote_resize(Remote *remote, uint64_t arena_limit);

/* Returns NULL if the daemon holds no such model. */
const Wire__ModelStats *stats_find_model(const Wire__Stats *stats, uint64_t id);
/* Whether `wanted` is the name, or the id in decimal. */
bool model_is_called(const char *name, uint64_t id, const char *wanted);
/* `name` may also be an id. Fails with -ENOENT, or -ENOTUNIQ if several models match. */
int stats_find_named(const Wire__Stats *stats, const char *name, uint64_t *ret_id);

/* Pins that the daemon has stored for a model that it does not hold, perhaps because the file is gone. Such a
 * model has no id, so its pins are found by the path that was pinned, its name or its fingerprint. */

/* The daemon stores one name for all files with one fingerprint, so it may be that of another file. This
 * returns the name of the file that was pinned. */
const char *absent_pins_name(const Wire__AbsentPins *pins);

/* Finds the entry that the user means by `model`, or sets `ret` to NULL. A path takes precedence over a name.
 * Fails with -ENOTUNIQ if a name or fingerprint fits several files. */
int absent_pins_find(const Wire__Stats *stats, const char *model, const Wire__AbsentPins **ret);

/* Removes the caller's pins on that file, or everyone's for an administrator. `ret` gets a Done. */
int absent_pins_remove(Remote *remote, const Wire__AbsentPins *pins, Wire__ToClient **ret);
