/* A catalog holds a model's open files, and lists where each slice lies in them. It goes to the daemon as it
 * is, so the daemon knows no file format and opens no path.
 *
 * One thread builds it. The first expertd_open() seals it, after which the list never changes and any thread
 * may use it. The engine and each open model hold a reference. All of its clients share its watch and its
 * view, which guard their own state. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "client/lib/file_view.h"
#include "client/lib/file_watch.h"
#include "proto/bounds.h"

typedef struct {
    uint32_t layer, n_experts, n_parts;
    uint32_t first_slice; /* Slices are numbered by group, then part, then expert. */
    uint32_t number; /* The daemon's. Once sealed, groups with equal extents share this and their slices. */
    char *part_names[MAX_PARTS];
} CatalogGroup;

struct expertd_catalog {
    atomic_uint n_refs;
    atomic_bool sealed;
    pthread_mutex_t sealing;
    char name[MAX_NAME_BYTES];
    WeightsFile *files;
    FileWatch watch;
    FileView view;
    CatalogGroup *groups;
    expertd_extent *extents;
    size_t n_files, n_groups, n_extents;
    size_t files_capacity, groups_capacity, extents_capacity;
};

/* Checks that the catalog is complete, forbids changes, and takes a reference. */
int catalog_seal(expertd_catalog *catalog);

/* The size of the slices that need room in the arena, which are those of files that are not in RAM. */
uint64_t catalog_bytes(const expertd_catalog *catalog);

static inline uint32_t catalog_slice(const CatalogGroup *group, uint32_t part, uint32_t expert) {
    return group->first_slice + part * group->n_experts + expert;
}
