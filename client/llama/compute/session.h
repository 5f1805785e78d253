/* A connection to the daemon, and the scratch memory of one graph's computation. Each concurrent caller
 * borrows its own from the model's pool, so contexts on different threads share nothing. */
#pragma once

#include <pthread.h>

#include "base/array.h"
#include "client/formats/gguf_model.h"
#include "client/lib/include/expertd.h"
#include "client/llama/compute/kernel.h"
#include "client/llama/compute/routing.h"
#include "proto/run_stats.h"

typedef struct Session Session;
struct Session {
    Session *next;
    expertd_client *client;
    expertd_model *model;
    unsigned file_changes; /* The count at which `model` was opened. */
    uint64_t counted[N_RUN_COUNTERS];

    Kernels kernels;
    Routing routing;
    Scratch nodes, converted, wave, gathered, results;
};

typedef struct {
    expertd_catalog *catalog;
    char name[MODEL_NAME_BYTES];
    uint64_t expert_bytes;
    atomic_bool is_announced;
    _Atomic(Session *) idle;
} SessionPool;

/* No session may be borrowed. */
void session_pool_deinit(SessionPool *pool);

/* `file_changes` counts the changes of the model's files. The session serves no bytes from before them. */
int session_borrow(SessionPool *pool, unsigned file_changes, Session **ret);
/* Also reports the session's use to the daemon and the RunStats. */
void session_give_back(SessionPool *pool, Session *session);
