/* Usage: attention_speed BACKEND|- REPEATS HEAD_SIZE GROUPS GROUP POSITIONS TOKENS f16|q8_0
 * Times attention with ggml's kernel and with expertd's, in turns, on all of ggml's threads. The tokens are
 * the last of the positions. Each turn prints a line of JSON. */
#include <err.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "client/kernels/kernels.h"
#include "tests/kernels/live_ggml.h"
#include "tests/support/random.h"

/* One token goes through as many layers as fit here, so that no cache holds them. */
#define CACHE_BYTES (512 * MIB)

typedef struct {
    AttentionWork work;
    float *scratch;
    _Atomic uint32_t next;
} Job;

static void *allocate(size_t size) {
    void *memory = aligned_alloc(CACHE_LINE, align_up(size, CACHE_LINE));

    if (!memory)
        err(EXIT_FAILURE, "cannot allocate");
    return memset(memory, 0, size);
}

static float *random_floats(size_t n, float size) {
    static uint64_t random = 1;
    float *values = allocate(n * sizeof(float));

    for (size_t i = 0; i < n; i++)
        values[i] = size * ((float)random_below(&random, 1 << 24) * 0x1p-23F - 1);
    return values;
}

static View make_cache(const Attention *problem, size_t n_layers) {
    size_t n_groups = problem->n_heads / problem->group,
           head = ggml_row_size(problem->key_type, problem->key_size);
    size_t n_rows = n_groups * problem->n_cells;
    float *values = random_floats(n_rows * problem->key_size, 2);
    char *cache = allocate(n_layers * n_rows * head);

    ggml_quantize_chunk(problem->key_type, values, cache, 0, (int64_t)n_rows, problem->key_size, NULL);
    for (size_t layer = 1; layer < n_layers; layer++)
        memcpy(cache + layer * n_rows * head, cache, n_rows * head);
    free(values);
    return (View){cache, n_groups * head, head};
}

static View make_mask(const Attention *problem) {
    size_t n = problem->n_positions;
    uint16_t *mask = allocate(n * problem->n_tokens * sizeof(uint16_t));

    for (size_t token = 0; token < problem->n_tokens; token++)
        for (size_t p = n - problem->n_tokens + token + 1; p < n; p++)
            mask[token * n + p] = FLOAT16_MASKED;
    return (View){(char *)mask, n * sizeof(uint16_t)};
}

static void attend(struct ggml_tensor *node, int thread, int n_threads, void *userdata) {
    Job *job = userdata;

    for (uint32_t piece; (piece = job->next++) < job->work.n_chunks;)
        attention_do_chunk(&job->work, piece, job->scratch + (size_t)thread * job->work.scratch_floats);
}

static Attention in_layer(Attention problem, size_t layer, float *outputs) {
    problem.keys.data += layer * problem.n_cells * problem.keys.row;
    problem.values.data += layer * problem.n_cells * problem.values.row;
    problem.outputs = outputs;
    return problem;
}

static void take_turn(LiveGgml *live, const Attention *problem, size_t n_layers, Job *job) {
    size_t n_outputs = (size_t)problem->value_size * problem->n_heads * problem->n_tokens;
    float *theirs = problem->outputs, *ours = theirs + n_outputs;
    uint64_t start = now_ns();

    for (size_t layer = 0; layer < n_layers; layer++) {
        Attention own = in_layer(*problem, layer, theirs);

        live_ggml_attend(live, &own);
    }

    uint64_t middle = now_ns();
    for (size_t layer = 0; layer < n_layers; layer++) {
        job->work.problem = in_layer(*problem, layer, ours);
        job->next = 0;
        live_ggml_on_every_thread(live, attend, job);
        for (uint32_t head = 0; head < attention_count_merges(&job->work); head++)
            attention_merge(&job->work, head);
    }
    printf("{\"ggml\": %g, \"expertd\": %g}\n", (double)(middle - start) / SECOND / (double)n_layers,
           (double)(now_ns() - middle) / SECOND / (double)n_layers);
    if (memcmp((void *)ours, (void *)theirs, n_outputs * sizeof(float)) != 0)
        errx(EXIT_FAILURE, "the results are not ggml's");
}

static uint32_t count_of(const char *word) {
    long count = strtol(word, NULL, 10);

    if (count < 1 || count > INT32_MAX)
        errx(EXIT_FAILURE, "'%s' is not a positive number", word);
    return (uint32_t)count;
}

int main(int argc, char **argv) {
    if (argc != 9)
        errx(EXIT_FAILURE,
             "usage: attention_speed BACKEND|- REPEATS HEAD_SIZE GROUPS GROUP POSITIONS TOKENS f16|q8_0");

    uint32_t n_threads = (uint32_t)sysconf(_SC_NPROCESSORS_ONLN), size = count_of(argv[3]),
             group = count_of(argv[5]);
    uint32_t n_heads = count_of(argv[4]) * group, n_positions = count_of(argv[6]),
             n_tokens = count_of(argv[7]);
    int type = strcmp(argv[8], "f16") == 0 ? CACHE_F16 : CACHE_Q8_0;
    LiveGgml live = live_ggml_open(strcmp(argv[1], "-") != 0 ? argv[1] : NULL, (int)n_threads);
    Attention problem = {size,
                         size,
                         type,
                         type,
                         group,
                         n_heads,
                         n_tokens,
                         1,
                         n_positions,
                         n_positions,
                         n_threads,
                         1 / sqrtf((float)size),
                         .quantise_query = live.quantise_query};
    size_t head = size * sizeof(float), n_outputs = (size_t)size * n_heads * n_tokens;
    size_t layer_bytes = 2 * ggml_row_size(type, size) * (n_heads / group) * n_positions;
    size_t n_layers = n_tokens > 1 ? 1 : CACHE_BYTES / layer_bytes + 1;
    AttentionChain chains[MOST_ATTENTION_CHAINS];
    AttentionChain chain =
        attention_trial(&problem, chains, attention_list_chains(&problem, kernel_isa(), chains),
                        &(AttentionReference){live_ggml_attend, &live});

    if (!chain.walk || n_tokens > n_positions)
        errx(EXIT_FAILURE, "no chain gives this ggml's bits for these sizes");
    problem.queries = (View){(char *)random_floats(n_outputs, 3), head * n_heads, head};
    problem.keys = make_cache(&problem, n_layers);
    problem.values = make_cache(&problem, n_layers);
    problem.mask = make_mask(&problem);
    problem.outputs = allocate(2 * n_outputs * sizeof(float));

    Job job = {attention_divide(&problem, chain, n_threads)};
    job.scratch = attention_place(&job.work, allocate(attention_memory_size(&job.work, n_threads)));
    for (uint32_t i = count_of(argv[2]); i > 0; i--)
        take_turn(&live, &problem, n_layers, &job);
    return EXIT_SUCCESS;
}
