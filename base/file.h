#pragma once

#include <limits.h>
#include <stddef.h>
#include <sys/uio.h>

/* Opens a regular file for reading, without hanging on a FIFO. */
int file_open_regular(const char *path, size_t *ret_size);
/* The bytes, for free(), are followed by a zero. -EFBIG above `limit`. */
int file_read_whole(const char *path, size_t limit, char **ret, size_t *ret_size);

/* UTF-8 without a byte order mark, for free(), from a file in that or in UTF-16 with a mark. */
int fd_read_text(int fd, const char *name, size_t limit, char **ret);

/* After a crash or a failure, `path` has either its old contents or all of the new.
 * A device or a pipe is written to, and a symbolic link is followed. */
int file_replace(const char *path, const struct iovec *pieces, size_t n_pieces);

/* Like mkdir -p, for the owner only. */
int directory_make(const char *path);
/* Without following links. */
int path_make_absolute(const char *path, char ret[PATH_MAX]);
