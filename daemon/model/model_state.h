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

typedef enum { DOSSIER_PROFILE, DOSSIER_PINS, DOSSIER_FILES } DossierFile;

typedef struct Dossier Dossier;
struct Dossier {
    char fingerprint[FINGERPRINT_SIZE], name[MAX_NAME_BYTES];
    Group *groups;
    uint32_t n_groups, n_experts;
    uint64_t *hits, *misses, *tokens; /* by expert, expert and group */
    PinSet *pin_sets;

    /* The rest is dossier_files.c's. */
    LIST_ENTRY(Dossier) link;
    size_t n_refs;
    bool changed[DOSSIER_FILES];
    bool off_limits[DOSSIER_FILES]; /* the file could not be read, and must not be lost */
    bool saving, save_again;
    char save_error[320];
};

/* NULL when out of memory. */
Dossier *dossier_new(const Catalog *catalog, const char *fingerprint, const char *name);
void dossier_free(Dossier *dossier);

/* `expert` is numbered through the whole model. */
static inline uint64_t dossier_uses(const Dossier *dossier, uint32_t expert) {
    return dossier->hits[expert] + dossier->misses[expert];
}

/* A view of the counts, for free(). NULL when out of memory. */
Wire__Profile *dossier_profile(Dossier *dossier);
int dossier_put_profile(Dossier *dossier, const Wire__Profile *profile);

/* The user's set, made if need be. NULL when out of memory. */
PinSet *dossier_pin_set(Dossier *dossier, uid_t uid);
bool dossier_pins(const Dossier *dossier, uint32_t expert);
/* The pins file's bytes, for free(). NULL when out of memory. */
void *dossier_pack_pins(const Dossier *dossier, size_t *ret_size);
int dossier_put_pins(Dossier *dossier, const Wire__Pins *pins);
