/* Rounds of work for threads that have no barrier: those inside one of ggml's custom ops.
 *
 * Pieces are dealt through a counter. Whoever finishes a round's last piece plans the next, alone, and may
 * block while doing so. Nobody waits for a thread that has not arrived, so any number of them will do. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* It must be zeroed before use. The counts are not reset between rounds. */
typedef struct {
    _Alignas(64) _Atomic uint32_t published; /* a futex; its top bit ends the work */
    _Atomic uint32_t claimed, done, n_sleepers;
    uint32_t round_start;
    atomic_bool started;
} Rounds;

typedef struct {
    uint32_t (*plan_round)(void *job); /* returns the number of pieces, or 0 at the end */
    void (*do_piece)(void *job, uint32_t piece);
} RoundsWork;

/* Returns when all the work is done. `n_threads` guides the shares and the waits, and may be wrong. */
void rounds_join(Rounds *rounds, const RoundsWork *work, void *job, int n_threads);
