/* Hashes the bytes of a model file that are not experts: its header and its dense weights. */
#pragma once

#include "client/lib/catalog.h"

/* Each part of the catalog must be contiguous. Returns -ECANCELED once `*stop` is set. */
int dense_hash(expertd_catalog *catalog, size_t file, const atomic_bool *stop, uint64_t *ret);
