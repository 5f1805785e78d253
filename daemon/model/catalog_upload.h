/* A catalog on its way in, which its peer owns. It is assembled from messages (CatalogPiece on the wire),
 * and then a worker checks it against its files.
 *
 * The check also keeps one copy of each layout, so the event loop can tell whether two catalogs of
 * millions of slices are the same from two pointers. A hash would not do: a forged one could give a client
 * another catalog's bytes. */
#pragma once

#include "base/readers.h"
#include "cache/cache.h"
#include "daemon/io/workers.h"
#include "daemon/model/pin_set.h"
#include "daemon/model/profile.h"

typedef enum { UPLOAD_ARRIVING, UPLOAD_CHECKING, UPLOAD_CHECKED } UploadStage;

typedef struct {
    UploadStage stage;
    Charge memory; /* its user is the sender */
    Layout draft;
    ModelFile **files;
    size_t n_files, n_mirrors, files_capacity, groups_capacity, extents_capacity;
    char name[MAX_NAME_BYTES];
    bool passive, partial;
    uint64_t mapped_bytes;
    Readers readers; /* as the sender declares them */

    /* The check sets these. Whoever takes a pointer leaves NULL. */
    JobResult outcome;
    const Layout *layout;
    Fingerprint fingerprint;
    Profile *profile; /* as stored, or empty */
    bool profile_off_limits;
    FileLocation location; /* its path is the first file's */
    bool is_reachable;     /* The daemon can see each file at its path. */

    void (*checked)(void *owner);
    void *owner;
    Job job;
} CatalogUpload;

/* NULL when out of memory. */
CatalogUpload *upload_new(User *user);
/* If the check is running, the upload is freed when it ends, and `checked` is not called. */
void upload_free(CatalogUpload *upload);

/* Adds all of a message but its extents. It takes `fd`, which is negative if the message has no file. */
int upload_add_message(CatalogUpload *upload, const Wire__CatalogPiece *message, int fd);
/* Then this adds those. There may be a million, so it is for workers. */
int upload_add_extents(CatalogUpload *upload, const Wire__CatalogPiece *message);
void upload_check(CatalogUpload *upload, void (*checked)(void *owner), void *owner);

/* Gives up a layout that was taken from an upload. It accepts NULL. */
void shared_layout_unref(const Layout *layout);
