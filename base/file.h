/* Finding and reading the files that users name. Any of them may be huge, of the wrong kind or a pipe, so
 * each read has a limit, and a text is judged by its start. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

/* Opens a regular file for reading, without hanging on a FIFO. */
int file_open_regular(const char *path, size_t *ret_size);
/* The caller frees the bytes, which are followed by a zero. Fails with -EFBIG above `limit`. */
int file_read_whole(const char *path, size_t limit, char **ret, size_t *ret_size);

/* Below, `is_of_kind` gets a file's first few kilobytes as UTF-8, and may change them. */

/* Reads UTF-8, or UTF-16 with a byte order mark. Gives UTF-8 without a mark, which the caller frees. If
 * `is_of_kind` refuses the start, it gives only that, for the caller's parser to say what is wrong with it.
 */
int fd_read_text(int fd, const char *name, size_t limit, bool (*is_of_kind)(char *start), char **ret);
/* Returns 1 if it is a regular file whose start `is_of_kind` accepts. */
int file_starts_like(const char *path, bool (*is_of_kind)(char *start));

/* Works like mkdir -p. Only the owner may use the new directories. */
int directory_make(const char *path);
/* A path below one of the XDG base directories. Returns false for a user without one. */
bool path_of_user(const char *variable, const char *in_home, const char *name, char ret[PATH_MAX]);
/* Puts the working directory before a relative path. Symbolic links are not resolved. */
int path_make_absolute(const char *path, char ret[PATH_MAX]);

/* Fills those of descriptors 0, 1 and 2 that are closed, so that no file or socket gets one of these numbers
 * and with it the program's output. Reads and writes still fail on them, and exec() closes them again. */
void fd_reserve_standard(void);
