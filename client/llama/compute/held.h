/* The slices of a request that are in use at one time. */
#pragma once

#include "base/macros.h"
#include "client/lib/ledger.h"

#define MOST_HELD_SLICES 32
/* A prompt holds few bytes at a time, so that their slots go back to the daemon soon. */
#define PROMPT_HELD_BYTES (8 * MIB)

typedef struct {
    expertd_slice slices[MOST_HELD_SLICES];
    uint32_t n_slices;
    const expertd_slice *unhashed[MOST_HELD_SLICES]; /* Any thread may hash these, before any uses them. */
    uint32_t n_unhashed;
} HeldSlices;

/* Waits for a slice, and takes others that are there too, up to about `most_bytes`. Unless `n_rows` is NULL,
 * it has the rows of each expert of the request, and `most_rows` is a limit too. The last slices must have
 * been released. Returns how many it took, which is 0 at the end of a stage, or a negative errno. */
int held_take(HeldSlices *held, Ledger *ledger, size_t most_bytes, const uint32_t *n_rows,
              uint32_t most_rows);
