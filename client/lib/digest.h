/* Hashes of a model's bytes, by which a change to its files is told from a `touch`. */
#pragma once

#include "base/macros.h"
#include "client/files/kept_file.h"
#include "client/lib/include/expertd.h"

#define DIGEST_CHUNK MIB

typedef struct {
    KeptFile *file;
    expertd_extent extent;
    uint64_t hash;
} Digest;

/* The hash of an extent whose bytes are in memory. */
uint64_t digest_of(const void *bytes, const expertd_extent *extent);
/* Reads each extent and fills in its hash, on several threads. With `forgets`, the page cache keeps nothing.
 */
int digests_take(Digest *digests, size_t n, bool forgets);
