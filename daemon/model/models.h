/* The daemon's side of the cache's models: their names, directories and counters, and each client's handle.
 * A model outlives its clients for as long as some of it is resident or pinned. */
#pragma once

#include "cache/cache.h"
#include "daemon/memory/sealed_memfd.h"
#include "daemon/model/catalog_upload.h"

typedef struct Peer Peer;

/* A Model's userdata. */
typedef struct {
    uint64_t id;
    char name[MAX_NAME_BYTES];
    ModelState *state;
    SealedMemfd directory;
    Wire__Counters counters;
    uint64_t failed_reads;
    size_t n_handles;
    bool warmed; /* since it last had no handle */
} ModelRecord;

/* A CacheClient's userdata. */
typedef struct {
    Peer *peer;
    CacheClient *client;
    ModelFile **sources;
} Handle;

static inline ModelRecord *model_record(const Model *model) {
    return model->userdata;
}

static inline ModelRecord *handle_record(const Handle *handle) {
    return model_record(handle->client->model);
}

/* Takes the sources and the state out of a upload that passed its check. */
int handle_open(Cache *cache, CatalogUpload *upload, Peer *peer, Handle **ret);
void handle_close(Cache *cache, Handle *handle);

/* Adds a routing decision to the model's profile. Call it before its slices are read. */
void model_count_step(const Model *model, const Step *step);
/* Reads as many of the profile's experts as fit, the most used first, and counts them in `done`. */
void model_warm(Cache *cache, Model *model, BackgroundKind kind, Wire__Done *done);
/* Tells the policy what share of the tokens may choose each expert. */
void model_suggest(const Cache *cache, Model *model, const float *shares);
void done_add_expert(Wire__Done *done, const Model *model, uint32_t expert);

/* Removes models that are of no more use. */
void models_tidy(Cache *cache);
/* None may have a handle. */
void models_remove_all(Cache *cache);
