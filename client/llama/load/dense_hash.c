#include "client/llama/load/dense_hash.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

/* Compiled in, so that the preload library needs no other library. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/macros.h"

#define CHUNK_BYTES MIB

/* The first tensor of experts that starts at `offset` or later, or else an empty range at the file's end. */
static ByteRange next_experts(const expertd_catalog *catalog, size_t file, uint64_t size, uint64_t offset) {
    ByteRange next = {size, size};

    for (uint32_t group = 0; group < expertd_catalog_n_groups(catalog); group++)
        for (uint32_t part = 0; part < expertd_catalog_n_parts(catalog, group); part++) {
            const expertd_extent *first = expertd_catalog_extents(catalog, group, part);
            const expertd_extent *last = first + expertd_catalog_n_experts(catalog, group) - 1;

            if (first->file == file && first->offset >= offset && first->offset < next.start)
                next = (ByteRange){first->offset, last->offset + last->length};
        }
    return next;
}

/* It reads rather than maps, because touching the mapping of a truncated file would kill the process. */
static int hash_range(KeptFile *file, ByteRange range, char *chunk, const atomic_bool *stop, uint64_t *hash) {
    for (uint64_t at = range.start; at < range.end; at += CHUNK_BYTES) {
        uint64_t length = MIN(CHUNK_BYTES, range.end - at);
        int r = *stop ? fail(ECANCELED, "the model is being freed") : kept_file_read(file, at, length, chunk);

        if (r < 0)
            return r;
        *hash = XXH3_64bits_withSeed(chunk, length, *hash);
    }
    return 0;
}

int dense_hash(const expertd_catalog *catalog, size_t file, KeptFile *source, ByteRange table,
               const atomic_bool *stop, uint64_t *ret) {
    char *chunk = malloc(CHUNK_BYTES);
    uint64_t hash = 0;
    int r = chunk ? 0 : fail_no_memory();

    /* Read-ahead would run from dense weights on into experts. */
    posix_fadvise(kept_file_fd(source), 0, 0, POSIX_FADV_RANDOM);
    for (uint64_t at = 0; r == 0 && at < source->size;) {
        ByteRange skipped = next_experts(catalog, file, source->size, at);

        if (table.end > at && table.start < skipped.start)
            skipped = table;
        r = hash_range(source, (ByteRange){at, skipped.start}, chunk, stop, &hash);
        at = skipped.end;
    }
    free(chunk);
    if (r == 0)
        *ret = hash;
    return r;
}
