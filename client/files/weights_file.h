/* A model file that a library keeps open. If the host closes it, it is opened again by its path. These
 * functions return -EBADF if the path no longer leads to it. Any thread may call them. */
#pragma once

#include <stdint.h>

#include "client/files/descriptor.h"

typedef struct {
    Descriptor descriptor;
    char *path;
    const char *name; /* The path's last component, for messages. */
    uint64_t size;    /* This and `modified` are from when the file was opened. */
    struct timespec modified;
    /* The mapping of a file that lives in RAM, as on tmpfs; otherwise NULL. Its slices come from here and
     * never from the arena: a copy would waste memory, and would miss writes through a mapping, which change
     * none of such a file's times. */
    const char *memory;
} KeptFile;

/* The caller keeps `fd`. kept_file_close() is needed after a failure too. */
int kept_file_open(KeptFile *file, int fd);
void kept_file_close(KeptFile *file);

/* Returns a descriptor that is certain to be the library's own. The file keeps it. */
int kept_file_fd(KeptFile *file);
/* This makes one system call, unless the file must be opened again. */
int kept_file_stat(KeptFile *file, struct stat *ret);
int kept_file_read(KeptFile *file, uint64_t offset, uint64_t length, char *to);

/* The failure for a byte at `offset` that lies beyond the file's present end. */
int kept_file_truncated(const KeptFile *file, uint64_t offset);
/* The failure for a file that has been written to, and now has this size. */
int kept_file_stale(const KeptFile *file, uint64_t size);

/* Calls `work` on this thread and on some others, `most` in all at most, and waits for them. */
void helpers_run(const char *name, size_t most, void *(*work)(void *), void *argument);
