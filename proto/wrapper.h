/* What `expertctl wrap` leaves in a program's place: a copy of the wrapper, which ends with a trailer. The
 * program itself stays in that folder, since it finds its libraries from there. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRAPPED_SUFFIX ".before-expertd"
#define WRAPPER_MARK "expertd wrapper, version 1"
/* This holds $LD_LIBRARY_PATH while expertctl runs, which must not load the program's libraries. */
#define HELD_LIBRARY_PATH "EXPERTD_LIBRARY_PATH"

typedef struct {
    char expertctl[PATH_MAX];
    char mark[32];
} WrapperTrailer;

/* Returns false if the file is no wrapper. */
static inline bool wrapper_read_trailer(int fd, WrapperTrailer *ret) {
    struct stat status;

    return fstat(fd, &status) == 0 &&
           pread(fd, ret, sizeof(*ret), status.st_size - (off_t)sizeof(*ret)) == sizeof(*ret) &&
           strncmp(ret->mark, WRAPPER_MARK, sizeof(ret->mark)) == 0 && !ret->expertctl[PATH_MAX - 1];
}
