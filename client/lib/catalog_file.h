/* One file of a catalog. If the host closes its descriptor, the file is opened again by its path. These
 * functions return -EBADF if the path no longer leads to it. Any thread may call them. */
#pragma once

#include <stdint.h>

#include "client/lib/descriptor.h"

typedef struct {
    Descriptor descriptor;
    char *path;
    const char *name; /* The path's last component, for messages. */
    uint64_t size;    /* This and `modified` are from when the file was added. */
    struct timespec modified;
    /* The mapping of a file that lives in RAM, as on tmpfs; otherwise NULL. Its slices come from here and
     * never from the arena: a copy would waste memory, and would miss writes through a mapping, which change
     * none of such a file's times. */
    const char *memory;
} CatalogFile;

/* The caller keeps `fd`. catalog_file_close() is needed after a failure too. */
int catalog_file_open(CatalogFile *file, int fd);
void catalog_file_close(CatalogFile *file);

/* Returns a descriptor that is certain to be the library's own. The file keeps it. */
int catalog_file_fd(CatalogFile *file);
/* This makes one system call, unless the file must be opened again. */
int catalog_file_stat(CatalogFile *file, struct stat *ret);
int catalog_file_read(CatalogFile *file, uint64_t offset, uint64_t length, char *to);

/* The failure for a byte at `offset` that lies beyond the file's present end. */
int catalog_file_truncated(const CatalogFile *file, uint64_t offset);
/* The failure for a file that has been written to, and now has this size. */
int catalog_file_stale(const CatalogFile *file, uint64_t size);
