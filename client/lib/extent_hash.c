#include "client/lib/extent_hash.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* Compiled in, so that the libraries need no other library. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"

/* It is a sum over chunks, so that a file's bytes need not be in memory all at once. */
uint64_t extent_hash_of(const void *bytes, const expertd_extent *extent) {
    uint64_t hash = 0;

    for (uint64_t at = 0; at < extent->length; at += HASH_CHUNK)
        hash += XXH3_64bits_withSeed((const char *)bytes + at, MIN(HASH_CHUNK, extent->length - at),
                                     extent->offset + at);
    return hash;
}

typedef struct {
    ExtentHash *hashes;
    bool forgets;
    char *buffers[MOST_READING_THREADS];
    atomic_int result; /* This and `cause` are of the first failure. */
    char cause[512];
} HashJob;

/* It reads rather than maps, because touching the mapping of a truncated file would kill the process. */
static void hash_extent(const void *argument, size_t index, unsigned thread) {
    HashJob *job = (HashJob *)argument;
    ExtentHash *item = &job->hashes[index];
    const expertd_extent *extent = &item->extent;
    char **buffer = &job->buffers[thread];

    if (job->result)
        return;

    int r = *buffer || (*buffer = malloc(HASH_CHUNK)) ? 0 : fail_no_memory();
    /* Read-ahead would run on into experts. */
    posix_fadvise(weights_file_fd(item->file), 0, 0, POSIX_FADV_RANDOM);
    item->hash = 0;
    for (uint64_t at = 0; r == 0 && at < extent->length; at += HASH_CHUNK) {
        expertd_extent chunk = {extent->offset + at, MIN(HASH_CHUNK, extent->length - at)};

        r = weights_file_read(item->file, chunk.offset, chunk.length, *buffer);
        item->hash += r == 0 ? extent_hash_of(*buffer, &chunk) : 0;
    }
    if (r < 0 && atomic_compare_exchange_strong(&job->result, &(int){0}, r))
        snprintf(job->cause, sizeof(job->cause), "%s", error_text());
    if (job->forgets)
        posix_fadvise(weights_file_fd(item->file), (off_t)extent->offset, (off_t)extent->length,
                      POSIX_FADV_DONTNEED);
}

int extent_hashes_read(ExtentHash *hashes, size_t n, bool forgets) {
    HashJob job = {hashes, forgets};

    weights_files_share_reads("expertd-hash", hash_extent, &job, n);
    for (size_t i = 0; i < MOST_READING_THREADS; i++)
        free(job.buffers[i]);
    return job.result < 0 ? fail(-job.result, "%s", job.cause) : 0;
}
