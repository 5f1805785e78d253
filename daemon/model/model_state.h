/* What is remembered of a model from one daemon to the next: how it was used, and who pinned what.
 * It is filed under a fingerprint of the model's contents, so it follows a file that is moved or copied. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "cache/catalog.h"
#include "daemon/io/workers.h"
#include "proto/bounds.h"
#include "proto/expertd.pb-c.h"

#define FINGERPRINT_SIZE 33

typedef struct PinSet PinSet;
struct PinSet {
    PinSet *next;
    uid_t uid;
    char *path;
    bool pinned[]; /* by expert */
};

typedef enum { STATE_PROFILE, STATE_PINS, N_STATE_FILES } StateFile;

typedef struct ModelState ModelState;
struct ModelState {
    char fingerprint[FINGERPRINT_SIZE], name[MAX_NAME_BYTES];
    Group *groups;
    uint32_t n_groups, n_experts;
    uint64_t *hits, *misses, *tokens; /* by expert, expert and group */
    PinSet *pin_sets;

    /* The rest is model_state_files.c's. */
    LIST_ENTRY(ModelState) link;
    size_t n_refs;
    bool changed[N_STATE_FILES];
    bool off_limits[N_STATE_FILES]; /* the file could not be read, and must not be lost */
    bool saving, save_again;
    char save_error[320];
};

/* NULL when out of memory. */
ModelState *model_state_new(const Catalog *catalog, const char *fingerprint, const char *name);
void model_state_free(ModelState *state);

/* `expert` is numbered through the whole model. */
static inline uint64_t model_state_uses(const ModelState *state, uint32_t expert) {
    return state->hits[expert] + state->misses[expert];
}

/* A view of the counts, for free(). NULL when out of memory. */
Wire__Profile *model_state_profile(ModelState *state);
int model_state_put_profile(ModelState *state, const Wire__Profile *profile);

/* The user's set, made if need be. NULL when out of memory. */
PinSet *model_state_pin_set(ModelState *state, uid_t uid);
bool model_state_pins(const ModelState *state, uint32_t expert);
/* The pins file's bytes, for free(). NULL when out of memory. */
void *model_state_pack_pins(const ModelState *state, size_t *ret_size);
int model_state_put_pins(ModelState *state, const Wire__Pins *pins);
