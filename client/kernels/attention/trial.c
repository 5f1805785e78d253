#include "client/kernels/attention/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/kernels/formats.h"
#include "client/kernels/trial.h"

/* From here on, ggml splits one token's positions, and takes a batch by tiles. */
#define SPLIT_POSITIONS 512
#define TILE_TOKENS 64
/* Some chains differ only in a head's one sum, and then in about one head of four. */
#define LEAST_QUERIES 96
/* A model with latent attention has over a hundred wide heads in its one group, which would take long. */
#define LARGEST_GROUP 16
#define MOST_SAMPLES 3
/* To be quick, a batch attends only to so many positions, which span three tiles, and most of its tokens
 * attend to few of those. */
#define BATCH_REACH 140
#define DENSE_TOKENS 16
/* The rounding of a sink shows only if it weighs about as much as all positions do. */
#define SINK_REACH 6
#define FLOAT16_HALF 0x3800

typedef struct {
    uint32_t n_tokens, n_sequences, n_positions;
    uint32_t reach; /* Unless this is 0, the mask hides all later positions. */
} Sample;

/* Each kind has its bounds, and both a padded number of positions and an odd one. */
static const Sample samples[][MOST_SAMPLES] = {
    [BATCH_ONE] = {{1, 1, 256}, {1, 1, SPLIT_POSITIONS - 1}, {1, 2, SPLIT_POSITIONS}},
    [BATCH_ONE_LONG] = {{1, 1, SPLIT_POSITIONS}, {1, 1, SPLIT_POSITIONS + 29}},
    [BATCH_FEW] = {{2, 1, SPLIT_POSITIONS, BATCH_REACH}, {TILE_TOKENS - 1, 1, 256, BATCH_REACH}, {3, 1, 77}},
    [BATCH_MANY] = {{TILE_TOKENS, 1, 256, BATCH_REACH}, {TILE_TOKENS + 1, 1, BATCH_REACH - 1}},
};

BatchKind attention_batch_kind(const Attention *problem) {
    if (problem->n_tokens > 1)
        return problem->n_tokens < TILE_TOKENS ? BATCH_FEW : BATCH_MANY;
    return problem->n_sequences == 1 && problem->n_positions >= SPLIT_POSITIONS ? BATCH_ONE_LONG : BATCH_ONE;
}

size_t attention_list_chains(const Attention *problem, Isa most, AttentionChain ret[MOST_ATTENTION_CHAINS]) {
    BatchKind kind = attention_batch_kind(problem);
    bool has_float16 = problem->key_type == CACHE_F16 || problem->value_type == CACHE_F16;
    bool is_float16 = problem->key_type == CACHE_F16 && problem->value_type == CACHE_F16;
    size_t n = 0;

    for (Isa isa = attention_is_supported(problem) ? most : ISA_NONE; isa != ISA_NONE; isa--) {
        if (kind == BATCH_MANY && is_float16)
            ret[n++] = (AttentionChain){isa, WALK_TILES};
        for (int rounds = 0; rounds <= has_float16; rounds++) {
            for (int fused = 0; kind == BATCH_ONE_LONG && is_float16 && fused < 4; fused++)
                ret[n++] = (AttentionChain){isa, WALK_SPLIT, rounds, fused & 1, fused & 2};
            ret[n++] = (AttentionChain){isa, WALK_ROWS, rounds};
        }
    }
    for (size_t i = problem->sinks ? n : 0; i-- > 0; n++) {
        ret[n] = ret[i];
        ret[n].fuses_sink = true;
    }
    return n;
}

/* Every part of a sample comes from one allocation, or is only measured while there is none. */
typedef struct {
    char *start;
    size_t used;
    uint64_t random;
} SampleMemory;

static void *take(SampleMemory *memory, size_t size) {
    memory->used += align_up(size, CACHE_LINE);
    return memory->start ? memory->start + memory->used - align_up(size, CACHE_LINE) : NULL;
}

static float random_unit(SampleMemory *memory) {
    return (float)(int32_t)trial_random(&memory->random) * 0x1p-31F;
}

/* Values lie around 1 in size. All groups and sequences have the same rows. */
static View make_cache(SampleMemory *memory, int type, size_t size, size_t n_cells) {
    size_t row = format_row_size(format_of(type), size);
    size_t n_pairs = row * n_cells / sizeof(uint32_t);
    uint32_t *pairs = take(memory, row * n_cells);

    for (size_t i = 0; pairs && i < n_pairs; i++) {
        pairs[i] = trial_random(&memory->random);
        pairs[i] = type == CACHE_F16 ? (pairs[i] & 0x87FF87FF) | FLOAT16_HALF * 0x10001U : pairs[i];
    }
    for (size_t at = 0; pairs && type == CACHE_Q8_0 && at < row * n_cells; at += format_of(Q8_0).size)
        ((uint8_t *)pairs)[at + 1] = (((uint8_t *)pairs)[at + 1] & 3) | 0x20;
    return (View){(const char *)pairs, row};
}

/* Scores differ by about 1, so that every position shows in the sums. */
static View make_queries(SampleMemory *memory, const Attention *problem) {
    size_t head = problem->key_size, n = head * problem->n_heads * problem->n_tokens * problem->n_sequences;
    float *queries = take(memory, n * sizeof(float)), size = 2 / (problem->scale * sqrtf((float)head));

    for (size_t i = 0; queries && i < n; i++)
        queries[i] = size * random_unit(memory);
    head *= sizeof(float);
    return (View){(const char *)queries, head * problem->n_heads, head,
                  head * problem->n_heads * problem->n_tokens};
}

static View make_mask(SampleMemory *memory, const Attention *problem, size_t reach) {
    size_t n = problem->n_positions;
    uint16_t *mask = take(memory, n * align_up(problem->n_tokens, TILE_TOKENS) * sizeof(uint16_t));

    for (size_t i = 0; mask && i < n * problem->n_tokens; i++) {
        uint32_t bits = trial_random(&memory->random);
        bool is_rare = bits % 16 == 0,
             is_live = i / n % DENSE_TOKENS && reach > SINK_REACH ? is_rare : !is_rare;

        mask[i] = !is_live || i % n >= reach ? FLOAT16_MASKED
                  : bits >> 30               ? 0
                                             : FLOAT16_HALF | (bits >> 8 & 0x83FF);
    }
    return (View){(const char *)mask, n * sizeof(uint16_t)};
}

static View make_cells(SampleMemory *memory, const Attention *problem) {
    int32_t *cells = take(memory, problem->n_positions * sizeof(int32_t));

    for (size_t i = 0; cells && i < problem->n_positions; i++)
        cells[i] = (int32_t)(trial_random(&memory->random) % problem->n_cells);
    return (View){(const char *)cells};
}

/* Most are above every score of a short reach. */
static const float *make_sinks(SampleMemory *memory, const Attention *problem) {
    float *sinks = take(memory, problem->n_heads * sizeof(float));

    for (size_t i = 0; sinks && i < problem->n_heads; i++)
        sinks[i] = i % 4 == 3 ? random_unit(memory) : 3 + random_unit(memory) / 2;
    return sinks;
}

static size_t outputs_size(const Attention *problem) {
    return sizeof(float) * problem->value_size * problem->n_heads * problem->n_tokens * problem->n_sequences;
}

/* The outputs have room for two results. A sample that has to tell chains apart gets more heads. */
static Attention make_problem(SampleMemory *memory, const Attention *like, Sample sample, bool is_telling) {
    Attention problem = *like;

    problem.group = MIN(like->group, LARGEST_GROUP);
    problem.n_heads =
        problem.group *
        (is_telling ? (uint32_t)divide_up(LEAST_QUERIES, (size_t)problem.group * sample.n_tokens) : 1);
    problem.n_tokens = sample.n_tokens;
    problem.n_sequences = sample.n_sequences;
    problem.n_positions = problem.n_cells = sample.n_positions;
    problem.queries = make_queries(memory, &problem);
    problem.keys = make_cache(memory, like->key_type, like->key_size, problem.n_cells);
    problem.values = make_cache(memory, like->value_type, like->value_size, problem.n_cells);
    problem.mask = make_mask(memory, &problem, sample.reach ? sample.reach : sample.n_positions);
    problem.cells = like->cells.data ? make_cells(memory, &problem) : (View){0};
    problem.sinks = like->sinks ? make_sinks(memory, &problem) : NULL;
    problem.outputs = take(memory, 2 * outputs_size(&problem));
    return problem;
}

/* Returns those of the `surviving` chains, a bit for each, that agree with the reference. */
static uint64_t compare(Attention problem, const AttentionChain *chains, uint64_t surviving,
                        const AttentionReference *reference) {
    const char *expected = (const char *)problem.outputs;
    size_t size = outputs_size(&problem);

    if (!expected || !reference->attend(reference->userdata, &problem))
        return 0;
    problem.outputs += size / sizeof(float);
    for (size_t i = 0; i < MOST_ATTENTION_CHAINS; i++)
        if (surviving >> i & 1 && (!attention_compute(&problem, chains[i], 1) ||
                                   memcmp(expected, (char *)problem.outputs, size) != 0))
            surviving &= ~((uint64_t)1 << i);
    return surviving;
}

static uint64_t try_sample(const Attention *like, Sample sample, const AttentionChain *chains,
                           uint64_t surviving, const AttentionReference *reference, bool is_telling) {
    SampleMemory memory = {0};

    make_problem(&memory, like, sample, is_telling);
    if (!surviving || !(memory.start = calloc(1, memory.used)))
        return 0;
    memory.used = 0;
    surviving = compare(make_problem(&memory, like, sample, is_telling), chains, surviving, reference);
    free(memory.start);
    return surviving;
}

AttentionChain attention_trial(const Attention *like, const AttentionChain *chains, size_t n_chains,
                               const AttentionReference *reference) {
    const Sample *own = samples[attention_batch_kind(like)];
    uint64_t surviving = ((uint64_t)1 << n_chains) - 1;

    if (like->sinks)
        surviving = try_sample(like, (Sample){own->n_tokens, 1, own->n_positions, SINK_REACH}, chains,
                               surviving, reference, true);
    for (size_t i = 0; i < MOST_SAMPLES && own[i].n_tokens; i++)
        surviving = try_sample(like, own[i], chains, surviving, reference, i == 0);
    return surviving ? chains[__builtin_ctzll(surviving)] : (AttentionChain){0};
}
