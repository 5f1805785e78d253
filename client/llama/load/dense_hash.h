/* Hashes the bytes of a model file that are neither experts nor a lazy table: its header and its dense
 * weights. */
#pragma once

#include "client/files/kept_file.h"
#include "client/lib/include/expertd.h"

typedef struct {
    uint64_t start, end;
} ByteRange;

/* `table` may be empty. `source` is the catalog's file number `file`, and each part of the catalog must be
 * contiguous. Returns -ECANCELED once `*stop` is set. */
int dense_hash(const expertd_catalog *catalog, size_t file, KeptFile *source, ByteRange table,
               const atomic_bool *stop, uint64_t *ret);
