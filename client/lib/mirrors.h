/* Finds and opens the mirrors of a catalog's files. No problem with them is a failure. */
#pragma once

#include "client/files/mirror_list.h"
#include "proto/bounds.h"

typedef struct {
    MirrorList *lists;
    bool has_stalled;
    char notice[1024]; /* The first problem, or empty. */
} MirrorSearch;

void mirror_search_init(MirrorSearch *search);
void mirror_search_deinit(MirrorSearch *search);

/* Returns how many descriptors it has opened. `original` is a real path. */
size_t mirror_search_open(MirrorSearch *search, const char *original, int ret[MAX_MIRRORS]);
