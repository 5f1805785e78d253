/* Makes the copy that a mirror is. It is written under another name until it is whole, and what is there
 * already is compared rather than written, so a copy that was cut short goes on where it is not yet right. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t bytes; /* of all the files to be done, for the progress bar */
    uint64_t done, written;
} CopyProgress;

/* The bytes that the copy takes already, whole or not. */
uint64_t copy_present_bytes(const char *copy);
/* A file that is called `copy` is never written to: it is adopted if it is equal, and refused if not. Either
 * way, nobody can then read it who cannot read the original. */
int copy_make(const char *original, const char *copy, CopyProgress *progress);
