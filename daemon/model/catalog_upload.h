/* A catalog on its way in: assembled from pieces, then checked against its files on a worker thread. */
#pragma once

#include "daemon/io/model_file.h"
#include "daemon/io/workers.h"
#include "daemon/model/model_state.h"
#include "proto/bounds.h"
#include "proto/expertd.pb-c.h"

typedef struct Draft Draft;
struct Draft {
    Catalog catalog;
    Source **sources; /* catalog.n_files of them */
    size_t sources_capacity, groups_capacity, extents_capacity;
    char name[MAX_NAME_BYTES];
    bool passive;

    bool checking;
    int result; /* of the check */
    char cause[256];
    Dossier *dossier; /* as loaded by the check */
    void (*checked)(Draft *draft, void *owner);
    void *owner;
    Job job;
};

/* If the check is running, the draft is freed when it ends, and `checked` is not called. */
void draft_free(Draft *draft);

/* Takes `fd`, which is negative if the piece has no file. */
int draft_add(Draft *draft, const Wire__CatalogPiece *piece, int fd);
void draft_check(Draft *draft, void (*checked)(Draft *draft, void *owner), void *owner);
