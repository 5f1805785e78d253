/* What `bench` measures and prints. A run is one llama-server's life: it loads the model, and answers two
 * requests.
 *
 * Stock and expertd get the same command, prompts and seed, so their text and probabilities can be
 * compared. The output has all that a reader of a bug report would ask about the machine, but not the
 * API key or the paths of the program and the model. */
#pragma once

#include "client/ctl/launch/paged_command.h"
#include "client/ctl/plan/machine.h"
#include "client/ctl/plan/model_summary.h"

/* The first request meets caches that are cold, and the second has another text. */
#define N_REQUESTS 2

typedef struct {
    char **command;
    uint64_t prompt_tokens, generated_tokens;
    bool is_compared; /* with stock llama.cpp */
} Workload;

typedef struct {
    double speeds[N_PHASES]; /* by llama.cpp's own clock */
    uint64_t hits, misses, bytes_read, bytes_uploaded;
} TimedRequest;

typedef struct {
    char build[64]; /* of llama.cpp */
    uint64_t loading_ns;
    TimedRequest requests[N_REQUESTS];
    uint64_t text_hash, probability_hash;
    SpeedVerdict verdicts[N_PHASES]; /* on the last request */
} TimedRun;

/* `paged` has been prepared, or is NULL for stock llama.cpp. */
int timed_run(const Workload *work, PagedCommand *paged, TimedRun *ret);

typedef struct {
    ModelSummary model;
    Machine machine;
    Workload work;
    uint64_t arena_bytes; /* the arena's size at the end; 0 if it was gone */
    TimedRun stock, paged;
} BenchResults;

int results_print(const BenchResults *results, bool json);
