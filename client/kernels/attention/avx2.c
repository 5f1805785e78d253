#include "client/kernels/vector/avx2.h"

#define BLOCK_VECTORS 3
#define BLOCK_ROWS 4
#include "client/kernels/attention/loops.h"

const AttentionPath attention_avx2 = {BLOCK_QUERIES, attend, merge_chunks, exp_of_each};
