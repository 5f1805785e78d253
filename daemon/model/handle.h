/* One client's use of one model: its descriptors, their devices, and its client of the cache. Its peer owns
 * it. Each read holds a reference too, so the descriptors outlive a client that leaves during one. */
#pragma once

#include "daemon/io/device.h"
#include "daemon/model/models.h"

typedef struct {
    size_t n_refs;
    struct Peer *peer; /* these three are NULL once it is closed */
    ModelRecord *model;
    CacheClient *client; /* its userdata is the handle */
    Charge memory;
    ModelFile **files;
    Device **devices; /* by file; NULL for one in memory */
    size_t n_files;
    char read_failure[512]; /* the cause of its last failed read */
} Handle;

/* Takes the files out of an upload that passed its check. */
int handle_open(Models *models, CatalogUpload *upload, struct Peer *peer, Handle **ret);
/* It gives up the peer's reference. */
void handle_close(Handle *handle);
Handle *handle_ref(Handle *handle);
void handle_unref(Handle *handle);

/* Adds a routing decision to the model's profile. Call it before the slices are read. */
void handle_count_decision(const Handle *handle, const Step *step);
