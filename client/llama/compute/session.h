/* A connection to the daemon, and the scratch memory of one graph's computation. Each concurrent caller
 * borrows its own from the model's pool, so contexts on different threads share nothing. */
#pragma once

#include <pthread.h>

#include "base/array.h"
#include "client/formats/gguf_model.h"
#include "client/lib/include/expertd.h"
#include "client/llama/compute/kernel.h"
#include "client/llama/compute/routing.h"
#include "client/llama/prefetch/lookahead.h"
#include "client/llama/prefetch/streaming.h"
#include "proto/bounds.h"

/* A request for uploads to a GPU. It stays open between graphs, since each takes only one of its parts. */
typedef struct {
    uint32_t group, n_experts, *experts;
    size_t capacity;
    uint32_t n_parts, n_done, parts[MAX_PARTS];
    bool has_misses;
} UploadRequest;

typedef struct SessionPool SessionPool;
typedef struct Session Session;
struct Session {
    Session *next;
    const SessionPool *pool;
    expertd_client *client;
    expertd_model *model;
    unsigned file_changes; /* The count at which `model` was opened. */

    Kernels kernels;
    Routing routing;
    UploadRequest upload;
    Layers layers;
    Lookahead lookahead;
    Streaming streaming;
    Scratch nodes, dense, converted, inputs, outputs, wave, gathered, results;
};

struct SessionPool {
    expertd_catalog *catalog;
    char name[MODEL_NAME_BYTES];
    uint64_t expert_bytes;
    atomic_bool is_announced;
    _Atomic(Session *) idle;
};

/* No session may be borrowed. */
void session_pool_deinit(SessionPool *pool);

/* `file_changes` counts the changes of the model's files. The session serves no bytes from before them. */
int session_borrow(SessionPool *pool, unsigned file_changes, Session **ret);
/* Calls streaming_read_next(). */
void session_stream(Session *session, const expertd_request *current, expertd_request next);
void session_end_request(Session *session);
/* The daemon hears of its use at the next miss, or session_pool_flush(). */
void session_give_back(SessionPool *pool, Session *session);
/* Ends the idle sessions' requests, and reports their use to the daemon. */
void session_pool_flush(SessionPool *pool);

/* Some experts may live in VRAM from now on, so new sessions have only those warmed that they have used. */
void sessions_expect_gpu(void);
