/* A file's new contents. They are written beside it, under a name that ends in ".tmp", and renamed over it,
 * so after a crash or a failure the file has either its old contents or all of the new. It keeps its mode,
 * and its owner where that is allowed. A symbolic link is followed. A pipe or a device is written to
 * directly, and so is an empty file that a rename cannot replace. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

typedef struct {
    int fd; /* to write to */
    const char *path;
    bool is_new, has_old_contents;
    char target[PATH_MAX], temporary[PATH_MAX + 32];
} Replacement;

/* replacement_close() is needed after a failure too. It discards what has not been committed. */
int replacement_open(Replacement *replacement, const char *path);
/* Lets only the owner read a file that is new. */
void replacement_make_private(const Replacement *replacement);
int replacement_write(const Replacement *replacement, const struct iovec *buffers, size_t n_buffers);
int replacement_commit(Replacement *replacement);
void replacement_close(Replacement *replacement);

/* Opens, writes and commits a replacement in one call. */
int file_replace(const char *path, const struct iovec *buffers, size_t n_buffers);

/* Fails if `path` is read-only, or holds something that is not a `kind`. A missing or empty file, a pipe and
 * a device pass. */
int file_check_replaceable(const char *path, const char *kind, bool (*is_of_kind)(char *start));
