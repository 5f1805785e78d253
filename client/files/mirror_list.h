/* The lists of mirrors that `expertctl mirror` keeps and that clients read. A list is text: the line
 * "# expertd-mirrors 1", then for each mirror the real path of a model file, a tab, and the copy's path. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef enum { MIRRORS_OF_USER, MIRRORS_OF_SYSTEM, N_MIRROR_LISTS } MirrorScope;

typedef struct {
    const char *original, *copy;
} ListedMirror;

typedef struct {
    char path[PATH_MAX]; /* It is empty for a user without a home. */
    char *text;
    ListedMirror *mirrors;
    size_t n_mirrors, capacity;
} MirrorList;

/* A list that does not exist is empty. mirror_list_deinit() is needed after a failure too. */
int mirror_list_read(MirrorList *list, MirrorScope scope);
void mirror_list_deinit(MirrorList *list);
int mirror_list_write(const MirrorList *list);

/* Fails for a path that a list cannot hold. */
int mirror_list_check_path(const char *path);
