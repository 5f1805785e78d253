#include "client/kernels/attention/attention.h"

#include <stdlib.h>

#include "base/macros.h"

/* The queries and sums of a chunk of rows stay in the first cache, or close to it. */
#define MOST_CHUNK_FLOATS (32 * KIB / sizeof(float))
/* A chunk then has room for four heads. Latent attention has keys of 576. */
#define MOST_HEAD_SIZE 1024
/* The later tokens of a prompt have more positions, so its chunks differ in length. More chunks even that
 * out, but each widens the keys and values again. */
#define TILE_CHUNKS_PER_THREAD 4

/* A core's prefetcher reads beyond its own scratch, and would keep taking the next thread's sums from it. */
#define SCRATCH_GAP (8 * KIB)

static const AttentionLoops *const loops[] = {
    [ISA_NONE] = NULL,
#ifdef __x86_64__
    [ISA_AVX2] = &attention_avx2,
    [ISA_AVX512] = &attention_avx512,
#endif
};

static bool is_supported_cache(int type, uint32_t size) {
    return (type == CACHE_F16 || type == CACHE_Q8_0) && size && size % HEAD_STEP == 0 &&
           size <= MOST_HEAD_SIZE;
}

bool attention_is_supported(const Attention *problem) {
    return is_supported_cache(problem->key_type, problem->key_size) &&
           is_supported_cache(problem->value_type, problem->value_size) &&
           (problem->key_type != CACHE_Q8_0 || problem->quantise_query);
}

/* A cell has the keys of all groups side by side, so the more heads a chunk has, the longer are its reads. */
static void divide_rows(AttentionWork *work, uint32_t n_threads) {
    const Attention *problem = &work->problem;
    size_t head_floats = (size_t)problem->key_size + problem->value_size;
    uint32_t n_walks = work->n_splits * problem->n_tokens * problem->n_sequences;
    uint32_t size = divide_up(problem->n_heads, divide_up(n_threads, n_walks));

    size = (uint32_t)MIN(MIN(size, MOST_CHUNK_HEADS), MOST_CHUNK_FLOATS / head_floats);
    work->chunk_size = size > problem->group ? size - size % problem->group : size;
    work->n_parts = divide_up(problem->n_heads, work->chunk_size);
    work->n_chunks = work->n_parts * n_walks;
    work->scratch_floats = work->chunk_size * head_floats;
}

static void divide_tiles(AttentionWork *work, uint32_t n_threads) {
    const Attention *problem = &work->problem;
    size_t head_floats = (size_t)problem->key_size + problem->value_size;
    uint32_t n_queries = problem->n_tokens * problem->group, block = loops[work->chain.isa]->block_queries;
    uint32_t n_groups = problem->n_heads / problem->group * problem->n_sequences;
    uint32_t n_blocks =
        divide_up(n_queries / block, divide_up((size_t)TILE_CHUNKS_PER_THREAD * n_threads, n_groups));

    work->chunk_size = MIN(n_blocks, MOST_CHUNK_QUERIES / block) * block;
    work->n_parts = divide_up(n_queries, work->chunk_size);
    work->n_chunks = work->n_parts * n_groups;
    work->scratch_floats = work->chunk_size * head_floats + TILE_POSITIONS * (head_floats + 2 * TILE_PADDING);
}

AttentionWork attention_divide(const Attention *problem, AttentionChain chain, uint32_t n_threads) {
    AttentionWork work = {*problem, chain, .n_splits = chain.walk == WALK_SPLIT ? problem->user_threads : 1};

    (chain.walk == WALK_TILES ? divide_tiles : divide_rows)(&work, n_threads);
    work.scratch_floats += SCRATCH_GAP / sizeof(float);
    return work;
}

static size_t count_split_results(const AttentionWork *work) {
    return (size_t)attention_count_merges(work) * work->n_splits;
}

static size_t splits_size(const AttentionWork *work) {
    return align_up(count_split_results(work) * (work->problem.value_size * sizeof(float) + sizeof(Softmax)),
                    CACHE_LINE);
}

size_t attention_memory_size(const AttentionWork *work, uint32_t n_threads) {
    return splits_size(work) + n_threads * work->scratch_floats * sizeof(float);
}

float *attention_place(AttentionWork *work, void *memory) {
    work->split_values = memory;
    work->split_softmaxes =
        (Softmax *)(work->split_values + count_split_results(work) * work->problem.value_size);
    return (float *)((char *)memory + splits_size(work));
}

void attention_do_chunk(const AttentionWork *work, uint32_t chunk, float *scratch) {
    loops[work->chain.isa]->attend(work, chunk, scratch);
}

uint32_t attention_count_merges(const AttentionWork *work) {
    return work->chain.walk == WALK_SPLIT ? work->problem.n_heads : 0;
}

void attention_merge(const AttentionWork *work, uint32_t head) {
    loops[work->chain.isa]->merge(work, head);
}

bool attention_compute(const Attention *problem, AttentionChain chain, uint32_t n_threads) {
    AttentionWork work = attention_divide(problem, chain, n_threads);
    void *memory = aligned_alloc(CACHE_LINE, attention_memory_size(&work, 1));

    if (!memory)
        return false;

    float *scratch = attention_place(&work, memory);
    for (uint32_t chunk = 0; chunk < work.n_chunks; chunk++)
        attention_do_chunk(&work, chunk, scratch);
    for (uint32_t head = 0; head < attention_count_merges(&work); head++)
        attention_merge(&work, head);
    free(memory);
    return true;
}
