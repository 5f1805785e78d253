#include "client/lib/timing.h"

#include "base/clock.h"
#include "base/macros.h"

/* Concurrent sequences and drafts share a batch, but seldom in greater numbers. */
#define MOST_GENERATED_TOKENS 32
/* llama.cpp begins with a batch or two of this size. */
#define WARM_UP_TOKENS 2
#define SHORTEST_IDLE_TIME (20 * MILLISECOND)

void timing_begin_batch(Timing *timing, TimingMark now, uint32_t n_tokens, uint32_t layer,
                        bool has_other_layers) {
    timing->batch = (Wire__Pace){.tokens = n_tokens, .batches = 1};
    timing->is_uneven = false;
    timing->first_layer = layer;
    timing->is_partial = has_other_layers;
    timing->start = now;
    /* Sampling and the first dense layers lie between two tokens. A longer pause is a wait for the user. */
    if (now.at - timing->generated_at < MAX(timing->generation_ns, SHORTEST_IDLE_TIME))
        timing->batch.time_ns = now.at - timing->generated_at;
}

void timing_count_request(Timing *timing, uint32_t n_tokens, uint32_t layer, uint64_t bytes,
                          bool has_misses) {
    timing->is_partial &= layer == timing->first_layer;
    timing->is_uneven |= n_tokens != timing->batch.tokens;
    timing->batch.tokens = MAX(timing->batch.tokens, n_tokens);
    timing->batch.missing_requests += has_misses;
    timing->batch.bytes_used += bytes;
}

Phase timing_end_batch(Timing *timing, TimingMark now, Wire__Pace *ret) {
    /* Of a prompt, llama.cpp sends only the last token through the last layer. */
    bool is_generation = timing->batch.tokens <= MOST_GENERATED_TOKENS && !timing->is_uneven;

    *ret = timing->batch;
    ret->time_ns += now.at - timing->start.at;
    ret->stall_ns = now.stall_ns - timing->start.stall_ns;
    /* The count also has what the daemon read in the background, perhaps long ago. */
    ret->bytes_read = MIN(now.bytes_read - timing->start.bytes_read, ret->bytes_used);
    /* One layer is no token, and a warm-up waits for all that a model's start must do. */
    if (timing->is_partial || (!timing->has_counted && ret->tokens == WARM_UP_TOKENS))
        *ret = (Wire__Pace){0};
    timing->has_counted |= ret->tokens > 0;
    timing->batch.tokens = 0;
    timing->generated_at = is_generation ? now.at : 0;
    timing->generation_ns = is_generation ? now.at - timing->start.at : 0;
    timing->read_at_end = now.bytes_read;
    timing->most_read_late = ret->bytes_used - ret->bytes_read;
    timing->phase = is_generation ? PHASE_GENERATION : PHASE_PROMPT;
    return timing->phase;
}

Phase timing_take_late_reads(Timing *timing, uint64_t bytes_read, Wire__Pace *ret) {
    *ret = (Wire__Pace){.bytes_read = MIN(bytes_read - timing->read_at_end, timing->most_read_late)};
    timing->most_read_late = 0;
    return timing->phase;
}
