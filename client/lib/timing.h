/* Times a client's batches. A batch runs from its first request to the next expertd_flush(). */
#pragma once

#include <stdbool.h>

#include "proto/pace.h"

/* A client's totals at one moment. */
typedef struct {
    uint64_t at, stall_ns, bytes_read;
} TimingMark;

typedef struct {
    Wire__Pace batch; /* the one under way, whose `tokens` is 0 between batches */
    bool is_uneven;   /* Its requests were for different numbers of tokens. */
    uint32_t first_layer;
    bool is_partial; /* It has used only one of the model's several layers. */
    bool has_counted;
    TimingMark start;
    uint64_t generated_at, generation_ns; /* the end and length of the last batch, if it was generation */

    /* The last batch's phase, the total that had been read at its end, and what more it may have read. */
    Phase phase;
    uint64_t read_at_end, most_read_late;
} Timing;

static inline bool timing_is_in_batch(const Timing *timing) {
    return timing->batch.tokens;
}

void timing_begin_batch(Timing *timing, TimingMark now, uint32_t n_tokens, uint32_t layer,
                        bool has_other_layers);
void timing_count_request(Timing *timing, uint32_t n_tokens, uint32_t layer, uint64_t bytes, bool has_misses);
/* `ret` is empty for a batch that says nothing of the speed. */
Phase timing_end_batch(Timing *timing, TimingMark now, Wire__Pace *ret);
/* The daemon's count of a batch's reads may come only after its end. This gives them, between two batches. */
Phase timing_take_late_reads(Timing *timing, uint64_t bytes_read, Wire__Pace *ret);
