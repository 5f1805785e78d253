/* The daemon's side of the cache's models: their names, directories, counters and costs. The event loop
 * owns them, so a worker names one by its id or keeps it with a task.
 *
 * A model is one layout of one list of files. It stays the same model when a file's times change; only its
 * cached bytes are dropped. It outlives its clients for as long as some of it is resident or pinned, or if it
 * was mapped. */
#pragma once

#include "daemon/memory/sealed_memfd.h"
#include "daemon/model/catalog_upload.h"
#include "daemon/model/model_state.h"

/* Each user with a handle or pins on a model is charged for the whole of it. */
typedef struct ModelUser {
    LIST_ENTRY(ModelUser) link;
    Charge memory, descriptor;
    size_t n_handles;
} ModelUser;

typedef struct ModelRecord ModelRecord;

typedef struct {
    Cache *cache;
    TAILQ_HEAD(, ModelRecord) list; /* among those without clients, the last used comes first */
    uint64_t last_id;
} Models;

struct ModelRecord {
    Models *models;
    TAILQ_ENTRY(ModelRecord) link;
    uint64_t id;
    char name[MAX_NAME_BYTES];
    Model *cached;
    const Layout *layout;
    uint64_t *file_ids;
    FileLocation location;
    uid_t opener; /* who gave its location */
    Readers readers;
    bool is_being_reviewed; /* Its readers may have become fewer. */
    ModelState *state;      /* it has a profile */
    SealedMemfd directory;
    LIST_HEAD(, ModelUser) users;
    size_t n_handles;
    size_t n_tasks;        /* messages that are still being handled, and need it to stay */
    size_t n_lookups;      /* pins that may be its own, and are being looked into */
    uint64_t mapped_bytes; /* of the page cache, that its clients may have mapped */
    bool has_run;          /* since it last had no handle, a client has opened it to run it */
    bool superseded;       /* its file has been rewritten or moved, so its bytes will not be asked for */
    Wire__Counters counters;
    uint64_t failed_reads;
};

static inline DirectoryNews *model_news(const ModelRecord *model) {
    return directory_news(model->directory.bytes, model->layout->n_slices);
}

/* The cache must be made with these. */
extern const CacheHooks models_cache_hooks;

void models_init(Models *models, Cache *cache);
ModelRecord *models_find(const Models *models, uint64_t id);
/* Removes models that are of no more use. */
void models_tidy(Models *models);
/* None may have a handle or a task. */
void models_remove_all(Models *models);

/* Finds or adds the model of an upload that passed its check, and counts a handle of the sender's on it. */
int models_open(Models *models, CatalogUpload *upload, ModelRecord **ret);
/* Undoes that. The model may be removed. */
void model_close(ModelRecord *model, User *user);
/* Whether it has a handle, a task or a pin. */
bool model_is_needed(const ModelRecord *model);
/* It must not be needed. Its slices leave the arena over the next turns. */
void model_remove(ModelRecord *model);
/* Brings the users' charges in line with the model's pins. */
void model_recharge(ModelRecord *model);

/* Keeps the model until model_end_task(), which may remove it. */
ModelRecord *model_begin_task(ModelRecord *model);
void model_end_task(ModelRecord *model);
