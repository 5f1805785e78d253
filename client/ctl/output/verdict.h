/* The verdict: one sentence that says what limits a client's speed, and which one change would help most.
 *
 * The client's time is part waiting for reads and part computing. Each change doubles one thing, which is
 * the drives, the arena or the threads, and so shortens one of the two. The change that saves the most
 * time names the limit. It goes by the daemon's statistics and this machine's cores, and measures nothing. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "proto/pace.h"

typedef struct {
    const char *limit; /* "disk", "compute" or "memory"; NULL if too little is known */
    double gain;       /* the speed after the change, over the speed now */
    char text[1536];
} SpeedVerdict;

/* The client need not be among those of `stats`. */
SpeedVerdict verdict_on_phase(const Wire__ClientStats *client, const Wire__Stats *stats, Phase phase);
/* Judges the phase that has taken more of the client's time. */
SpeedVerdict verdict_on(const Wire__ClientStats *client, const Wire__Stats *stats);
/* Returns NULL, which is JSON's null, if there is no verdict. */
json_object *verdict_json(const SpeedVerdict *verdict);
