/* Finds the chain that gives a reference's bits, for one shape of heads and one kind of batch. If there is
 * none, as for a ggml that computes in float16 with AVX512-FP16, the node stays with ggml. */
#pragma once

#include "client/kernels/attention/attention.h"

/* ggml chooses its code by these, and is assumed to keep it between the sizes that a trial samples. */
typedef enum { BATCH_ONE, BATCH_ONE_LONG, BATCH_FEW, BATCH_MANY } BatchKind;

typedef struct {
    bool (*attend)(void *userdata, const Attention *problem);
    void *userdata;
} AttentionReference;

/* Two instruction sets, two roundings, rows or four ways to merge splits, and two ways to add a sink. */
#define MOST_ATTENTION_CHAINS 40

BatchKind attention_batch_kind(const Attention *problem);
/* Lists the chains that could compute the problem, with instruction sets up to `most`. Returns how many. */
size_t attention_list_chains(const Attention *problem, Isa most, AttentionChain ret[MOST_ATTENTION_CHAINS]);
/* Returns the first of the chains that agrees with the reference, or one with WALK_NONE. The answer holds for
 * problems that differ from `like` only in their data, their strides, and numbers within their kind of batch.
 * It reads none of that data. */
AttentionChain attention_trial(const Attention *like, const AttentionChain *chains, size_t n_chains,
                               const AttentionReference *reference);
