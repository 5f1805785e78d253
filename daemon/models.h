/* The daemon's side of the cache's models: their names, directories and counters, and each client's handle.
 * A model outlives its clients for as long as some of it is resident. */
#pragma once

#include "daemon/cache/cache.h"
#include "daemon/draft.h"
#include "daemon/shared.h"

typedef struct Peer Peer;

/* A Model's userdata. */
typedef struct {
    char name[MAX_NAME_BYTES];
    Shared directory;
    Wire__Counters counters;
    size_t n_handles;
} ModelRecord;

/* A Tenant's userdata. */
typedef struct {
    Peer *peer;
    Tenant *tenant;
    Source **sources;
} Handle;

static inline ModelRecord *handle_record(const Handle *handle) {
    return handle->tenant->model->userdata;
}

/* Takes the sources out of a draft that passed its check. */
int handle_open(Cache *cache, Draft *draft, Peer *peer, Handle **ret);
void handle_close(Cache *cache, Handle *handle);

/* Removes unused models that hold nothing, and all others but the `keep` used last. */
void models_tidy(Cache *cache, size_t keep);
