/* A mapping of a model's files, from which the model is computed while it fits in memory. The page cache then
 * holds the one copy, and every slice is a hit. A catalog owns the view, and all of its clients share it.
 *
 * The client offers the view with its catalog. If the daemon accepts, the client fills the page cache with
 * large reads on several threads. It leaves the view at the next request after the daemon has cleared a flag
 * in the directory, or once it outgrows a limit of its own, which the daemon may not share. The experts are
 * then dropped from the page cache, and come from the arena. When one client leaves, all do, and for good. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "client/files/weights_file.h"
#include "client/lib/include/expertd.h"

/* A zeroed one is for a model that must not be mapped. */
typedef struct {
    WeightsFile *weights;
    char **files; /* the mapping of each; NULL for a file that has none of the ranges */
    size_t n_files;
    expertd_extent *ranges;
    size_t n_ranges;
    uint64_t bytes; /* the memory that the model takes */
    _Atomic uint64_t fits_until;
    atomic_bool is_filled, is_left;
} FileView;

/* A model that cannot be mapped is no failure: it goes to the arena. */
void file_view_init(FileView *view, WeightsFile *weights, size_t n_files, const expertd_extent *ranges,
                    size_t n_ranges, uint64_t other_bytes);
void file_view_deinit(FileView *view);

/* Whether the view has not been left, and the model fits within this process's own limits. */
bool file_view_is_usable(FileView *view);
/* Reads the ranges into the page cache and maps them, if that has not been done. It stops early once `go_on`
 * is 0. Returns the bytes that came from the disk. */
uint64_t file_view_fill(FileView *view, const _Atomic uint32_t *go_on);
/* Gives the ranges' memory back. They stay readable. */
void file_view_leave(FileView *view);
