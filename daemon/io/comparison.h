/* How much of one file the daemon has found equal to another. Clients share this, and it outlives them, so a
 * mirror is compared once. It holds for the two files' present versions only. */
#pragma once

#include "daemon/io/identity.h"

typedef struct {
    uint64_t original_id, original_version, copy_id, copy_version;
} ComparedFiles;

typedef struct Comparison {
    ComparedFiles files;
    uint64_t equal_bytes; /* from the start */
    bool differs;         /* at the byte that follows those */
    unsigned n_refs;
    TAILQ_ENTRY(Comparison) in_unused;
} Comparison;

/* NULL when out of memory. */
Comparison *comparison_ref(const KnownFile *original, const KnownFile *copy);
/* Accepts NULL. */
void comparison_unref(Comparison *comparison);
bool comparison_is_current(const Comparison *comparison, const KnownFile *original, const KnownFile *copy);
