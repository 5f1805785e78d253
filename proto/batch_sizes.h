/* The sizes at which a batch is treated differently. llama.cpp does not say whether a batch is a prompt, and
 * concurrent sequences and drafts put several generated tokens in one. So each size has its own question. */
#pragma once

/* Is it computed like one token? Up to here no expert can get the 8 rows from which kernels work in tiles, so
 * the weights' bytes set the pace. Such a batch looks ahead, holds all the slices that it can, shares one
 * token's choice of threads, and counts among the decode ops. */
#define MOST_SMALL_BATCH_TOKENS 7
/* Can the eviction policy learn from it as from one token? A batch is a prompt to the policy once its set of
 * experts stops predicting the next. A few parallel slots or drafted tokens still choose a small part of a
 * group. More touch most of it, and then only how often each expert was chosen tells anything. */
#define MOST_PREDICTIVE_TOKENS 8
/* Is reading the next layer whole worth it? A few tokens can use most of a small layer by chance, and the
 * reads would then waste more than they gain. */
#define LEAST_STREAMED_TOKENS 16
/* Does its speed count as generation's? Concurrent sequences and drafts share a batch, but seldom in greater
 * numbers. */
#define MOST_GENERATED_TOKENS 32
/* Does a trace record the tokens that have outputs as generated ones? A server decodes a few tokens for each
 * slot, and llama-perplexity by default wants the outputs of at least 256. */
#define MOST_TRACED_OUTPUTS 128
