/* Hashes of a model's bytes, by which a change to its files is told from a `touch`. */
#pragma once

#include "base/macros.h"
#include "client/files/weights_file.h"
#include "client/lib/include/expertd.h"

/* A chunk is a large read for a drive, and is still in the processor's cache when it is hashed. */
#define HASH_CHUNK MIB

typedef struct {
    WeightsFile *file;
    expertd_extent extent;
    uint64_t hash;
} ExtentHash;

/* The hash of an extent whose bytes are in memory. */
uint64_t extent_hash_of(const void *bytes, const expertd_extent *extent);
/* Reads each extent and fills in its hash, on several threads. With `forgets`, nothing stays cached. */
int extent_hashes_read(ExtentHash *hashes, size_t n, bool forgets);
