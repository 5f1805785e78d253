/* One of a model's files, which a catalog keeps open in someone else's process. If the host closes it, it is
 * opened again by its path, and the functions return -EBADF if that no longer leads to it. Any thread may
 * call them. */
#pragma once

#include <stdint.h>

#include "base/pool.h"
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
} WeightsFile;

/* The caller keeps `fd`. weights_file_close() is needed after a failure too. */
int weights_file_open(WeightsFile *file, int fd);
void weights_file_close(WeightsFile *file);

/* Returns a descriptor that is certain to be the library's own. The file keeps it. */
int weights_file_fd(WeightsFile *file);
/* This makes one system call, unless the file must be opened again. */
int weights_file_stat(WeightsFile *file, struct stat *ret);
int weights_file_read(WeightsFile *file, uint64_t offset, uint64_t length, char *to);

/* The failure for a byte at `offset` that lies beyond the file's present end. */
int weights_file_truncated(const WeightsFile *file, uint64_t offset);
/* The failure for a file that has been written to, and now has this size. */
int weights_file_stale(const WeightsFile *file, uint64_t size);

/* So many keep a drive busy, and go through its bytes about as fast as memory delivers. */
#define MOST_READING_THREADS 8

/* Like pool_share(), for chunks that each read a part of a file, on threads that last only for this job. */
void weights_files_share_reads(const char *name, ChunkFunction read, const void *job, size_t n_chunks);
