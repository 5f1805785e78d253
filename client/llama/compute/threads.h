/* Runs a session's graphs on as many of the user's threads as help, with the bits that all would give.
 *
 * `-t` is the most. The free cores are the processors that this process may use, less those that /proc/stat
 * shows other programs to use, and no more than the cgroup's quota. Programs of a lower priority do not
 * count. Small and large batches choose separately, since memory limits the one and arithmetic the other. */
#pragma once

#include "base/processors.h"
#include "client/llama/compute/runner.h"
#include "client/llama/compute/thread_count.h"
#include "proto/pace.h"

/* It starts zeroed. */
typedef struct {
    ProcessorUse use; /* at the last look */
    double cores, busy_cores;
    ThreadCount counts[N_PHASES];
    unsigned seed; /* for EXPERTD_THREADS=random, with which tests compare the bits at many counts */
    bool is_free_op[MOST_OPS];

    /* The batch under way, which may take several graphs. */
    uint64_t batch, ns;
    uint32_t n_tokens;
    int most;         /* the user's; 0 if that is not known */
    int n_threads;    /* 0 if there is no choice */
    bool is_uniform;  /* That number has not changed, so the batch's time says something about it. */
    bool suits_graph; /* The present graph's bits do not depend on it. */
} Threads;

/* Call this when a model is loaded. The first choice then follows what other programs have done since. */
void threads_note_loading(void);

/* Sets the runner's threads, for a graph of the batch with this number. No node may be custom yet. */
void threads_begin_graph(Threads *threads, Runner *runner, uint64_t batch, uint32_t n_tokens);
/* Chooses again in the middle of that graph. No node may be running. */
void threads_review(Threads *threads, Runner *runner);
void threads_end_graph(Threads *threads, uint64_t ns);
