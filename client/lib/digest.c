#include "client/lib/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

/* Compiled in, so that the libraries need no other library. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "client/lib/helpers.h"

/* It is a sum over chunks, so that a file's bytes need not be in memory all at once. */
uint64_t digest_of(const void *bytes, const expertd_extent *extent) {
    uint64_t hash = 0;

    for (uint64_t at = 0; at < extent->length; at += DIGEST_CHUNK)
        hash += XXH3_64bits_withSeed((const char *)bytes + at, MIN(DIGEST_CHUNK, extent->length - at),
                                     extent->offset + at);
    return hash;
}

typedef struct {
    Digest *digests;
    size_t n;
    bool forgets;
    _Atomic size_t next;
    atomic_int result; /* This and `cause` are of the first failure. */
    char cause[512];
} Work;

/* It reads rather than maps, because touching the mapping of a truncated file would kill the process. */
static int take(Digest *digest, char *buffer, bool forgets) {
    const expertd_extent *extent = &digest->extent;
    int r = 0;

    /* Read-ahead would run on into experts. */
    posix_fadvise(kept_file_fd(digest->file), 0, 0, POSIX_FADV_RANDOM);
    digest->hash = 0;
    for (uint64_t at = 0; r == 0 && at < extent->length; at += DIGEST_CHUNK) {
        expertd_extent chunk = {extent->offset + at, MIN(DIGEST_CHUNK, extent->length - at)};

        r = kept_file_read(digest->file, chunk.offset, chunk.length, buffer);
        digest->hash += r == 0 ? digest_of(buffer, &chunk) : 0;
    }
    if (forgets)
        posix_fadvise(kept_file_fd(digest->file), (off_t)extent->offset, (off_t)extent->length,
                      POSIX_FADV_DONTNEED);
    return r;
}

static void *take_some(void *argument) {
    Work *work = argument;
    char *buffer = malloc(DIGEST_CHUNK);

    for (size_t i; !work->result && (i = work->next++) < work->n;) {
        int r = buffer ? take(&work->digests[i], buffer, work->forgets) : fail_no_memory();

        if (r < 0 && atomic_compare_exchange_strong(&work->result, &(int){0}, r))
            snprintf(work->cause, sizeof(work->cause), "%s", error_text());
    }
    free(buffer);
    return NULL;
}

int digests_take(Digest *digests, size_t n, bool forgets) {
    Work work = {digests, n, forgets};

    helpers_run("expertd-hash", n, take_some, &work);
    return work.result < 0 ? fail(-work.result, "%s", work.cause) : 0;
}
