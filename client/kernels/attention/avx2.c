#include "client/kernels/vector/avx2.h"

#define BLOCK_VECTORS 3
#define BLOCK_ROWS 4
#include "client/kernels/attention/loops.h"

const AttentionLoops attention_avx2 = {BLOCK_QUERIES, attend, merge_splits, exp_of_each};
