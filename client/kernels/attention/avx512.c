#include "client/kernels/vector/avx512.h"

#define BLOCK_VECTORS 2
#define BLOCK_ROWS 8
#include "client/kernels/attention/loops.h"

const AttentionLoops attention_avx512 = {BLOCK_QUERIES, attend, merge_splits, exp_of_each};
