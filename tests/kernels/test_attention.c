/* Compares expertd's attention with ggml's, on seeded problems of every form. */
#include <math.h>

#include "client/kernels/attention/trial.h"
#include "tests/kernels/kernel_testing.h"

#define N_SHAPES 60
#define CASES_PER_SHAPE 8
#define MOST_BUFFERS 12
#define Q8_0_BYTES 34
#define TILE_TOKENS 64

typedef enum { DATA_PLAIN, DATA_WIDE, DATA_TINY, DATA_SPOILT, N_DATA_KINDS } DataKind;

typedef struct {
    uint64_t *random;
    DataKind kind;
    Guarded buffers[MOST_BUFFERS];
    size_t n_buffers;
} Case;

static void *allocate(Case *own, size_t size) {
    return (own->buffers[own->n_buffers++] = guarded_new(size)).bytes;
}

static float random_unit(uint64_t *random) {
    return (float)random_below(random, 1 << 24) * 0x1p-23F - 1;
}

/* Tiny data is subnormal or zero, with either sign. */
static uint16_t random_float16(const Case *own, uint16_t usual) {
    uint16_t bits = (uint16_t)random_below(own->random, 1 << 16);

    if (own->kind == DATA_TINY && bits % 3)
        return bits & (bits % 3 == 1 ? 0x83FF : 0x8000);
    return (bits & 0x8FFF) | usual;
}

/* As in llama.cpp, a cell has the rows of all groups. */
static View make_cache(Case *own, const Attention *problem, int type, size_t size) {
    static const uint16_t wild[] = {0x7C00, 0xFC00, 0x7E00, 0x7BFF};
    size_t head = type == CACHE_F16 ? 2 * size : size / 32 * Q8_0_BYTES,
           row = head * problem->n_heads / problem->group;
    size_t n_sequences = problem->cells.data ? 1 : problem->n_sequences,
           step = type == CACHE_F16 ? 1 : Q8_0_BYTES / 2;
    size_t n = row * problem->n_cells * n_sequences / 2;
    uint16_t *words = allocate(own, 2 * n);

    for (size_t i = 0; i < n; i++)
        words[i] = i % step ? (uint16_t)random_below(own->random, 1 << 16)
                            : random_float16(own, step == 1 ? 0x3000 : 0x1000);
    for (int i = 0; own->kind == DATA_SPOILT && i < 2; i++)
        words[random_below(own->random, n / step) * step] = PICK(own->random, wild);
    return (View){(char *)words, row, head, n_sequences > 1 ? row * problem->n_cells : 0};
}

/* Wide scores lie so far apart that their exponentials are subnormal or zero. */
static View make_queries(Case *own, const Attention *problem) {
    static const float wild[] = {INFINITY, -INFINITY, NAN, 1e5F, 1e-40F};
    size_t head = problem->key_size, n = head * problem->n_heads * problem->n_tokens * problem->n_sequences;
    float *queries = allocate(own, n * sizeof(float)), size = own->kind == DATA_WIDE ? 60 : 3;

    for (size_t i = 0; i < n; i++)
        queries[i] = size * random_unit(own->random);
    for (int i = 0; own->kind == DATA_SPOILT && i < 2; i++)
        queries[random_below(own->random, n)] = PICK(own->random, wild);
    head *= sizeof(float);
    return (View){(char *)queries, head * problem->n_heads, head,
                  head * problem->n_heads * problem->n_tokens};
}

/* With spoilt data, every token sees each tile's first position. For a tile that one token cannot see, ggml's
 * result depends on which other tokens its thread has. */
static View make_mask(Case *own, const Attention *problem) {
    size_t n = problem->n_positions, n_rows = (size_t)problem->n_tokens * problem->n_sequences;
    uint16_t *mask = allocate(own, n * n_rows * sizeof(uint16_t));
    uint32_t form = random_below(own->random, 5), used = (uint32_t)n - random_below(own->random, n / 3 + 1);
    size_t window = form == 1 ? 1 + random_below(own->random, 150) : n;

    for (size_t row = 0; row < n_rows; row++) {
        size_t later = problem->n_tokens - 1 - row % problem->n_tokens, end = used - MIN(later, used);
        bool is_blind = form == 2 && !random_below(own->random, 3);

        for (size_t p = 0; p < n; p++) {
            bool is_seen =
                form == 3 ? !random_below(own->random, 4) : p < end && p + window >= end && !is_blind;

            is_seen |=
                own->kind == DATA_SPOILT && problem->n_tokens >= TILE_TOKENS && p % TILE_POSITIONS == 0;
            mask[row * n + p] = !is_seen ? FLOAT16_MASKED : form == 4 ? random_float16(own, 0x3000) : 0;
        }
    }
    return (View){(char *)mask, n * sizeof(uint16_t), 0, n * problem->n_tokens * sizeof(uint16_t)};
}

static View make_cells(Case *own, const Attention *problem) {
    size_t n = (size_t)problem->n_positions * problem->n_sequences;
    int32_t *cells = allocate(own, n * sizeof(int32_t));

    for (size_t i = 0; i < n; i++)
        cells[i] = random_below(own->random, 20) ? (int32_t)random_below(own->random, problem->n_cells) : -1;
    return (View){(char *)cells, .sequence = problem->n_positions * sizeof(int32_t)};
}

static void choose_sizes(uint64_t *random, BatchKind kind, Attention *problem) {
    static const uint32_t few[] = {2, 3, 7, 24, 63}, many[] = {64, 65, 71, 96, 129};
    static const uint32_t shorter[] = {1, 7, 8, 15, 16, 17, 63, 64, 65, 127, 129, 256, 511},
                          longer[] = {512, 513, 527, 768, 1031};

    problem->n_heads =
        problem->group * (1 + random_below(random, kind == BATCH_MANY || problem->group > 8 ? 2 : 5));
    problem->n_tokens = kind == BATCH_FEW ? PICK(random, few) : kind == BATCH_MANY ? PICK(random, many) : 1;
    problem->n_sequences = kind == BATCH_ONE_LONG ? 1 : 1 + random_below(random, 2);
    problem->n_positions = kind == BATCH_ONE_LONG || (problem->n_sequences > 1 && kind == BATCH_ONE)
                               ? PICK(random, longer)
                               : PICK(random, shorter);
    problem->n_cells = problem->cells.data ? 1 + random_below(random, 900) : problem->n_positions;
}

static bool is_same(float a, float b) {
    return isnan(a) ? isnan(b) : a == b && (signbit(a) == signbit(b) || a == 0);
}

/* The chunks go backwards, so that one which wrote past its end would show. */
static void attend(Case *own, const Attention *problem, AttentionChain chain) {
    AttentionWork work = attention_divide(problem, chain, 1 + random_below(own->random, 20));
    float *scratch = attention_place(&work, allocate(own, attention_memory_size(&work, 1)));

    for (uint32_t chunk = work.n_chunks; chunk-- > 0;)
        attention_do_chunk(&work, chunk, scratch);
    for (uint32_t head = attention_count_merges(&work); head-- > 0;)
        attention_merge(&work, head);
}

/* Returns how many results were finite and not zero. */
static size_t check_case(Case own, LiveGgml *live, Attention problem, AttentionChain chain) {
    choose_sizes(own.random, attention_batch_kind(&problem), &problem);
    /* ggml fills a last, short tile with an earlier one's values, which shows only if those are not finite.
     */
    if (own.kind == DATA_SPOILT && chain.walk == WALK_TILES)
        problem.n_cells = problem.n_positions = (uint32_t)align_up(problem.n_positions, TILE_POSITIONS);

    size_t n = (size_t)problem.value_size * problem.n_heads * problem.n_tokens * problem.n_sequences,
           n_finite = 0;
    float *sinks = allocate(&own, problem.n_heads * sizeof(float));
    float *expected = allocate(&own, n * sizeof(float)), *got = allocate(&own, n * sizeof(float));

    for (size_t i = 0; i < problem.n_heads; i++)
        sinks[i] = 6 * random_unit(own.random);
    problem.sinks = problem.sinks ? sinks : NULL;
    problem.queries = make_queries(&own, &problem);
    problem.keys = make_cache(&own, &problem, problem.key_type, problem.key_size);
    problem.values = make_cache(&own, &problem, problem.value_type, problem.value_size);
    problem.mask = make_mask(&own, &problem);
    problem.cells = problem.cells.data ? make_cells(&own, &problem) : (View){0};
    problem.outputs = expected;
    live_ggml_attend(live, &problem);
    problem.outputs = memset(got, 0x55, n * sizeof(float));
    attend(&own, &problem, chain);
    for (size_t i = 0; i < n; i++) {
        if (!is_same(expected[i], got[i]))
            print_error(
                "walk %d, data %d, types %d and %d, %u tokens, %u positions: result %zu is %a, not %a\n",
                chain.walk, own.kind, problem.key_type, problem.value_type, problem.n_tokens,
                problem.n_positions, i, got[i], expected[i]);
        assert_true(is_same(expected[i], got[i]));
        n_finite += isfinite(expected[i]) && expected[i] != 0;
    }
    while (own.n_buffers)
        guarded_free(own.buffers[--own.n_buffers]);
    return n_finite;
}

/* Its pointers only say what it has. */
static Attention random_shape(uint64_t *random, const LiveGgml *live, BatchKind kind) {
    static const uint32_t sizes[][2] = {{64, 64}, {128, 128}, {128, 128}, {256, 256}, {192, 128}, {576, 512}};
    static const uint32_t groups[] = {1, 2, 3, 7, 8, 20}, threads[] = {1, 2, 3, 8, 40};
    static const int types[] = {CACHE_F16, CACHE_F16, CACHE_F16, CACHE_Q8_0};
    static const float present;
    const uint32_t *size = PICK(random, sizes);
    Attention shape = {size[0], size[1], .quantise_query = live->quantise_query};

    shape.key_type = PICK(random, types);
    shape.value_type = random_below(random, 4) ? shape.key_type : PICK(random, types);
    shape.group = PICK(random, groups);
    shape.n_tokens = kind == BATCH_FEW ? 2 : kind == BATCH_MANY ? TILE_TOKENS : 1;
    shape.n_sequences = 1;
    shape.n_positions = kind == BATCH_ONE_LONG ? 512 : 256;
    shape.user_threads = kind == BATCH_ONE_LONG ? PICK(random, threads) : 1;
    shape.scale = 1 / sqrtf((float)shape.key_size);
    shape.soft_cap = random_below(random, 5) ? 0 : 30;
    shape.sinks = random_below(random, 3) ? NULL : &present;
    shape.cells.data = live->takes_cells && !random_below(random, 3) ? "" : NULL;
    return shape;
}

static AttentionChain run_trial(const Attention *shape, const AttentionReference *reference) {
    AttentionChain chains[MOST_ATTENTION_CHAINS];

    return attention_trial(shape, chains, attention_list_chains(shape, kernel_isa(), chains), reference);
}

static void attention_gives_ggmls_bits(void **state) {
    LiveGgml live = open_backend();
    uint64_t random = 1;
    unsigned walks = 0;

    for (int i = 0; i < N_SHAPES; i++) {
        Attention shape = random_shape(&random, &live, (BatchKind)(i % 4));
        AttentionChain chain = run_trial(&shape, &(AttentionReference){live_ggml_attend, &live});
        size_t n_finite = 0;

        if (!chain.walk)
            print_error("no chain for kind %d, size %u, types %d and %d, cap %g, sinks %d, %u threads\n",
                        i % 4, shape.key_size, shape.key_type, shape.value_type, shape.soft_cap,
                        !!shape.sinks, shape.user_threads);
        assert_true(chain.walk);
        walks |= 1U << chain.walk;
        for (int k = 0; k < CASES_PER_SHAPE; k++)
            n_finite += check_case((Case){&random, (DataKind)(k % N_DATA_KINDS)}, &live, shape, chain);
        assert_true(n_finite > 0);
    }
    assert_int_equal(walks, 1 << WALK_ROWS | 1 << WALK_SPLIT | 1 << WALK_TILES);
    ggml_backend_free(live.backend);
}

static bool attend_by_chain(void *chain, const Attention *problem) {
    return attention_compute(problem, *(AttentionChain *)chain, 3);
}

/* Each chain plays the reference in turn. With one thread a split changes nothing, and neither does the width
 * of vectors for rows in Q8_0, so those chains are the same and are left out. */
static void no_wrong_chain_of_attention_passes_the_trial(void **state) {
    LiveGgml live = open_backend();
    uint64_t random = 2;

    for (int i = 0; i < 24; i++) {
        Attention shape = random_shape(&random, &live, (BatchKind)(i % 4));
        AttentionChain chains[MOST_ATTENTION_CHAINS];

        shape.user_threads = MAX(shape.user_threads, 2);
        shape.key_size = shape.value_size = 64 << i / 4 % 2;

        size_t n =
            attention_list_chains(&shape, shape.key_type == CACHE_Q8_0 ? ISA_AVX2 : kernel_isa(), chains);
        assert_in_range(n, 1, MOST_ATTENTION_CHAINS);
        for (size_t k = 0; k < n; k++) {
            AttentionChain right = chains[k];
            AttentionReference reference = {attend_by_chain, &right};

            chains[k] = chains[n - 1];
            assert_int_equal(attention_trial(&shape, chains, n - 1, &reference).walk, WALK_NONE);
            chains[k] = right;
            assert_int_equal(attention_trial(&shape, &right, 1, &reference).walk, right.walk);
        }
    }
    ggml_backend_free(live.backend);
}

static bool attend_by_tiles_from_32_tokens(void *unused, const Attention *problem) {
    return attention_compute(problem,
                             (AttentionChain){ISA_AVX2, problem->n_tokens < 32 ? WALK_ROWS : WALK_TILES}, 1);
}

static void another_threshold_leaves_those_batches_to_ggml(void **state) {
    LiveGgml live = open_backend();
    AttentionReference reference = {attend_by_tiles_from_32_tokens};
    Attention shape = {64, 64, CACHE_F16, CACHE_F16, .group = 2, .n_sequences = 1, .scale = 0.125F};
    const Walk expected[] = {WALK_ROWS, WALK_NONE, WALK_TILES};
    const uint32_t n_tokens[] = {1, 2, 64};

    for (size_t i = 0; i < N_ELEMENTS(n_tokens); i++) {
        shape.n_tokens = n_tokens[i];
        assert_int_equal(run_trial(&shape, &reference).walk, expected[i]);
    }
    ggml_backend_free(live.backend);
}

static void the_vector_exponential_is_libms_for_every_float(void **state) {
#ifdef __x86_64__
    const AttentionLoops *loops[] = {[ISA_AVX2] = &attention_avx2, [ISA_AVX512] = &attention_avx512};
    static union {
        float value;
        uint32_t bits;
    } inputs[1024], expected[1024], got[1024];

    if (!kernel_isa())
        skip();
    for (uint64_t first = 0; first <= UINT32_MAX; first += N_ELEMENTS(inputs)) {
        for (size_t i = 0; i < N_ELEMENTS(inputs); i++) {
            inputs[i].bits = (uint32_t)(first + i);
            expected[i].value = expf(inputs[i].value);
        }
        for (Isa isa = ISA_AVX2; isa <= kernel_isa(); isa++) {
            loops[isa]->exp(&inputs->value, &got->value, N_ELEMENTS(inputs));
            assert_int_equal(memcmp((void *)got, (void *)expected, sizeof(got)), 0);
        }
    }
#else
    skip();
#endif
}

RUN_TESTS(TEST(attention_gives_ggmls_bits), TEST(no_wrong_chain_of_attention_passes_the_trial),
          TEST(another_threshold_leaves_those_batches_to_ggml),
          TEST(the_vector_exponential_is_libms_for_every_float))
