/* Attention with the bits of ggml's FLASH_ATTN_EXT, on any number of threads.
 *
 * Each head's float operations keep ggml's order. The speed comes from sharing each key and value among
 * heads, and from filling vectors with positions or queries. trial.h finds the chain that a ggml uses. */
#pragma once

#include "client/kernels/attention/work.h"

/* Whether the kernels have loops for these sizes and types. */
bool attention_is_supported(const Attention *problem);

/* Divides the work so that it keeps `n_threads` busy. They may be more or fewer without changing a bit. */
AttentionWork attention_divide(const Attention *problem, AttentionChain chain, uint32_t n_threads);
/* The memory that the work needs. It must start at a cache line, and is given to attention_place(). */
size_t attention_memory_size(const AttentionWork *work, uint32_t n_threads);
/* Returns the start of the threads' scratch memory. */
float *attention_place(AttentionWork *work, void *memory);

/* The pieces may be done in any order, each with `scratch_floats` of its thread's own. */
void attention_do_piece(const AttentionWork *work, uint32_t piece, float *scratch);
/* When they are all done, so many heads must still be merged. */
uint32_t attention_count_merges(const AttentionWork *work);
void attention_merge(const AttentionWork *work, uint32_t head);

/* Does all of it on this thread, in the pieces of `n_threads`. False if out of memory. */
bool attention_compute(const Attention *problem, AttentionChain chain, uint32_t n_threads);
