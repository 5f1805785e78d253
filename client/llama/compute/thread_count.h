/* Chooses how many threads compute one kind of batch. It reads no clock and no file.
 *
 * Every node of ggml's ends in a barrier, so one thread without a core stalls them all. The count therefore
 * jumps to the number of free cores whenever that changes. In between, a neighbouring count is tried now and
 * then, in turns with the present one, and the faster stays. That leaves the daemon a core where it pays. */
#pragma once

#include <stdint.h>

/* It starts zeroed. */
typedef struct {
    int count, room;
    double free_cores; /* when `room` was last worked out */

    int direction;     /* of the next trial: 0 for fewer threads, and 1 for more */
    uint32_t waits[2]; /* the batches until a trial in each direction */
    int rival;         /* the count that is on trial, or 0 */
    uint32_t n_pairs;
    double lead; /* the sum of the logarithms of the rival's speed over the present count's */
    double lost; /* the time that the trial has cost, in batches */

    uint32_t last_tokens; /* of the last batch, if it ran with `count`, and else 0 */
    uint64_t last_ns;
} ThreadCount;

/* Returns the number of threads for the next batch, from 1 to `most`. */
int thread_count_choose(ThreadCount *choice, int most, double free_cores, uint32_t n_tokens);
/* Call this after that batch. */
void thread_count_note(ThreadCount *choice, int n_threads, uint32_t n_tokens, uint64_t ns);
