/* One context's use of one model: a connection to the daemon, what it has learnt, and its scratch memory.
 *
 * A context borrows a session from the model's pool, a token at a time, so contexts on different threads
 * share nothing. A session outlasts its context, and then goes to the next. */
#pragma once

#include <pthread.h>

#include "client/formats/gguf_model.h"
#include "client/lib/slice_hashes.h"
#include "client/llama/compute/attention.h"
#include "client/llama/compute/kernel.h"
#include "client/llama/compute/routing.h"
#include "client/llama/compute/threads.h"
#include "client/llama/prefetch/lookahead.h"

/* This is more than one token takes from a matrix, so resident slices are all taken at once. */
#define MOST_HELD_SLICES 32
/* A large batch holds few bytes at a time, so that the daemon can soon use their room for the next. */
#define PROMPT_HELD_BYTES (8 * MIB)

/* The slices of a request that are in use at one time. */
typedef struct {
    expertd_slice slices[MOST_HELD_SLICES];
    uint32_t n_slices;
    const expertd_slice *unhashed[MOST_HELD_SLICES]; /* Any thread may hash these, before any uses them. */
    uint32_t n_unhashed;
} HeldSlices;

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
    SliceHashes hashes;
    _Atomic(const void *) context; /* NULL if it has none */
    _Atomic uint64_t loan;         /* It is 0 unless the session is borrowed, and never repeats. */

    Kernels kernels;
    AttentionNodes attention;
    Threads threads;
    Replacements replacements;
    Routing routing;
    UploadRequest upload;
    Lookahead lookahead;
    Scratch all_experts, matmuls, dense, dense_inputs, converted, inputs, outputs, gathering, gathered,
        results;
};

struct SessionPool {
    expertd_catalog *catalog;
    char name[MODEL_NAME_BYTES];
    uint64_t expert_bytes;
    atomic_int announced;   /* where the user was last told that its experts come from */
    _Atomic(Session *) all; /* The list only grows, so it needs no lock, which a fork could leave held. */
};

void session_pool_deinit(SessionPool *pool);

int session_borrow(SessionPool *pool, const void *context, Session **ret);
/* `session` may be of a pool that has been freed. */
bool session_is_on_loan(const SessionPool *pool, const Session *session, uint64_t loan);
void session_give_back(Session *session);
/* Call this when a context is freed. */
void session_pool_forget(SessionPool *pool, const void *context);

/* Waits for a slice, and takes others that are there too, up to about `most_bytes`. Unless `n_rows` is NULL,
 * it has the rows of each expert of the request, and `most_rows` is a limit too. The last slices must have
 * been released. Returns how many it took, which is 0 at the end of a stage, or a negative errno. */
int held_take(HeldSlices *held, SliceHashes *hashes, size_t most_bytes, const uint32_t *n_rows,
              uint32_t most_rows);
/* A large batch that uses most of one layer's experts will use most of the next layer's, so this has that
 * layer read whole meanwhile. Call it after expertd_acquire(), with the group and parts of `next`. That must
 * not be the model's last layer, which llama.cpp computes only for the tokens whose logits are wanted. */
void session_stream(Session *session, const expertd_request *current, expertd_request next);
void session_end_request(Session *session);

/* Some experts may live in VRAM from now on, so new sessions have only those warmed that they have used. */
void sessions_expect_gpu(void);
