/* A catalog on its way in: assembled from pieces, then checked against its files on a worker thread. */
#pragma once

#include "daemon/io/model_file.h"
#include "daemon/io/workers.h"
#include "daemon/model/model_state.h"
#include "proto/bounds.h"
#include "proto/expertd.pb-c.h"

typedef struct CatalogUpload CatalogUpload;
struct CatalogUpload {
    Catalog catalog;
    ModelFile **sources; /* catalog.n_files of them */
    size_t sources_capacity, groups_capacity, extents_capacity;
    char name[MAX_NAME_BYTES];
    bool passive;

    bool checking;
    int result; /* of the check */
    char cause[256];
    ModelState *state; /* as loaded by the check */
    void (*checked)(CatalogUpload *upload, void *owner);
    void *owner;
    Job job;
};

/* If the check is running, the upload is freed when it ends, and `checked` is not called. */
void upload_free(CatalogUpload *upload);

/* Takes `fd`, which is negative if the piece has no file. */
int upload_add(CatalogUpload *upload, const Wire__CatalogPiece *piece, int fd);
void upload_check(CatalogUpload *upload, void (*checked)(CatalogUpload *upload, void *owner), void *owner);
