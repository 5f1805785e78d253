/* The sizes at which a batch is treated differently. llama.cpp does not say whether a batch is a prompt, and
 * concurrent sequences and drafts put several generated tokens in one. So each size has its own question. */
#pragma once

/* Is it computed like one token? Up to here no expert can get the 8 rows from which kernels work in tiles, so
 * the weights' bytes set the pace. Such a batch looks ahead, holds all the slices that it can, shares one
 * token's choice of threads, and counts among the decode ops. */
#define MOST_SMALL_BATCH_TOKENS 7
/* Is reading the next layer whole worth it? A few tokens can use most of a small layer by chance, and the
 * reads would then waste more than they gain. */
#define LEAST_STREAMED_TOKENS 16
