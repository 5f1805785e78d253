/* Usage: kernel_speed BACKEND|- avx2|best REPEATS ROWS[,ROWS...] [TYPE...]
 * Times a layer's MUL_MAT_ID with ggml's kernels and with expertd's, in turns, on all of ggml's threads. Both
 * quantise the inputs. Each turn prints a line of JSON. */
#include <err.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/system.h"
#include "client/kernels/formats.h"
#include "client/kernels/trial.h"
#include "client/llama/compute/rounds.h"
#include "tests/kernels/live_ggml.h"
#include "tests/support/random.h"

#define N_INPUTS ((size_t)2048)
#define N_OUTPUTS ((size_t)512)
#define PIECE_OUTPUTS ((size_t)64)
/* The threads meet after so many experts, as they do in a model with this top-k. */
#define ROUND_EXPERTS 8
/* With more than one row each, the experts are so many, and a token uses half of them. */
#define FEW_EXPERTS 16
#define MOST_ROWS 512
#define MOST_TOKENS (2 * MOST_ROWS)
/* One row goes to as many experts as fit here, so that no cache holds them. */
#define WEIGHT_BYTES (512 * MIB)
#define RESULT_BYTES (FEW_EXPERTS * MOST_ROWS * N_OUTPUTS * sizeof(float))

typedef struct {
    Rounds rounds;
    LiveGgml live;
    KernelPlan plan;
    double trial_seconds;
    uint8_t *weights, *quantised;
    float *inputs, *ours, *theirs;
    size_t slice_size, first_expert;
    uint32_t n_experts, n_used, n_tokens, n_rows;
    int32_t ids[FEW_EXPERTS * MOST_ROWS];
    const void *row_inputs[FEW_EXPERTS * MOST_ROWS];
    float *row_outputs[FEW_EXPERTS * MOST_ROWS];
    _Atomic size_t next;
    _Atomic uint64_t checksum;
} Layer;

static void *allocate(size_t size) {
    void *memory = aligned_alloc(huge_page_size(), align_up(size, huge_page_size()));

    if (!memory)
        err(EXIT_FAILURE, "cannot allocate");
    madvise(memory, size, MADV_HUGEPAGE);
    return memset(memory, 0, size);
}

static void fill_weights(Layer *layer, Format format) {
    uint64_t random = 1;

    layer->slice_size = N_OUTPUTS * format_row_size(format, N_INPUTS);
    trial_fill_weights(format.type, &random, layer->weights, layer->slice_size);
    for (size_t at = layer->slice_size; at + layer->slice_size <= WEIGHT_BYTES; at += layer->slice_size)
        memcpy(layer->weights + at, layer->weights, layer->slice_size);
}

static void route(Layer *layer, uint32_t n_rows) {
    layer->n_rows = n_rows;
    layer->n_experts = n_rows > 1 ? FEW_EXPERTS : (uint32_t)(WEIGHT_BYTES / layer->slice_size);
    layer->n_used = n_rows > 1 ? FEW_EXPERTS / 2 : layer->n_experts;
    layer->n_tokens = n_rows * layer->n_experts / layer->n_used;
    for (uint32_t i = 0; i < n_rows * layer->n_experts; i++) {
        uint32_t expert = i % layer->n_experts, place = expert * n_rows + i / layer->n_experts;

        layer->ids[i] = (int32_t)expert;
        layer->row_inputs[place] = layer->quantised + i / layer->n_used * kernel_input_size(&layer->plan);
        layer->row_outputs[place] = layer->ours + i * N_OUTPUTS;
    }
}

static void quantise(struct ggml_tensor *node, int thread, int n_threads, void *userdata) {
    Layer *layer = userdata;

    for (size_t token; (token = layer->next++) < layer->n_tokens;)
        kernel_quantise(&layer->plan, layer->inputs + token * N_INPUTS,
                        layer->quantised + token * kernel_input_size(&layer->plan));
}

static uint32_t plan_round(void *userdata) {
    Layer *layer = userdata;
    size_t n_experts = MIN(layer->n_experts - layer->next, ROUND_EXPERTS);

    layer->first_expert = layer->next;
    layer->next += n_experts;
    return (uint32_t)(n_experts * N_OUTPUTS / PIECE_OUTPUTS);
}

static void do_piece(void *userdata, uint32_t piece) {
    const Layer *layer = userdata;
    size_t expert = layer->first_expert + piece * PIECE_OUTPUTS / N_OUTPUTS;
    size_t first = piece * PIECE_OUTPUTS % N_OUTPUTS;
    KernelJob job = {layer->weights + expert * layer->slice_size,
                     first,
                     first + PIECE_OUTPUTS,
                     layer->n_rows,
                     layer->row_inputs + expert * layer->n_rows,
                     layer->row_outputs + expert * layer->n_rows};

    kernel_multiply(&layer->plan, &job);
}

static void multiply(struct ggml_tensor *node, int thread, int n_threads, void *layer) {
    rounds_join(&((Layer *)layer)->rounds, &(RoundsWork){plan_round, do_piece}, layer, thread, n_threads);
}

/* It reads a word of each cache line, and prefetches, which gives the most that memory can deliver. */
static void read_weights(struct ggml_tensor *node, int thread, int n_threads, void *userdata) {
    Layer *layer = userdata;
    uint64_t sum = 0;

    for (size_t first; (first = layer->next++ * MIB) < WEIGHT_BYTES;)
        for (const uint8_t *at = layer->weights + first; at < layer->weights + first + MIB;
             at += CACHE_LINE) {
            __builtin_prefetch(at + 4 * KIB, 0, 2);
            sum += *at;
        }
    layer->checksum += sum;
}

static double time_threads(Layer *layer, ggml_custom_op_t function) {
    static Lanes lanes;
    uint64_t start = now_ns();

    layer->next = 0;
    layer->rounds = (Rounds){&lanes};
    live_ggml_on_every_thread(&layer->live, function, layer);
    return (double)(now_ns() - start) / SECOND;
}

static void take_turn(Layer *layer, const char *name) {
    Product product = {layer->weights, N_INPUTS, N_OUTPUTS, layer->n_tokens, layer->inputs, layer->theirs};
    size_t n_results = (size_t)layer->n_experts * layer->n_rows * N_OUTPUTS;
    uint64_t start = now_ns();

    live_ggml_multiply(&layer->live, &product, (int)layer->n_experts, (int)layer->n_used, layer->ids);

    double theirs = (double)(now_ns() - start) / SECOND, ours = time_threads(layer, quantise);
    ours += time_threads(layer, multiply);
    if (memcmp((void *)layer->ours, (void *)layer->theirs, n_results * sizeof(float)) != 0)
        errx(EXIT_FAILURE, "%s with %u rows does not give ggml's bits", name, layer->n_rows);
    printf("{\"type\": \"%s\", \"rows\": %u, \"bytes\": %zu, \"ops\": %zu, \"ggml\": %g, \"expertd\": %g, "
           "\"trial\": %g, \"bandwidth\": %g}\n",
           name, layer->n_rows, layer->n_experts * layer->slice_size, 2 * n_results * N_INPUTS, theirs, ours,
           layer->trial_seconds, layer->n_rows > 1 ? 0 : WEIGHT_BYTES / time_threads(layer, read_weights));
}

static void measure(Layer *layer, Isa isa, Format format, long repeats, char *rows) {
    layer->live.type = format.type;

    Reference reference = live_ggml_reference(&layer->live);
    uint64_t start = now_ns();
    layer->plan = kernel_trial(isa, format.type, N_INPUTS, N_OUTPUTS, ALL_CHAINS, &reference);
    layer->trial_seconds = (double)(now_ns() - start) / SECOND;
    if (!layer->plan.many)
        errx(EXIT_FAILURE, "no chain of %s gives this ggml's bits", format.name);
    fill_weights(layer, format);
    do {
        long n_rows = strtol(rows, &rows, 10);

        if (n_rows < 1 || n_rows > MOST_ROWS)
            errx(EXIT_FAILURE, "rows must be 1 to %d", MOST_ROWS);
        route(layer, (uint32_t)n_rows);
        for (long i = 0; i < repeats; i++)
            take_turn(layer, format.name);
    } while (*rows++);
    kernel_plan_deinit(&layer->plan);
}

#define LIST_TYPE(name, ...) name,

int main(int argc, char **argv) {
    static const WeightType types[] = {EACH_FORMAT(LIST_TYPE)};
    static Layer layer;
    uint64_t random = 1;

    if (argc < 5)
        errx(EXIT_FAILURE, "usage: kernel_speed BACKEND|- avx2|best REPEATS ROWS[,ROWS...] [TYPE...]");
    layer.live =
        live_ggml_open(strcmp(argv[1], "-") != 0 ? argv[1] : NULL, (int)sysconf(_SC_NPROCESSORS_ONLN));
    layer.weights = allocate(WEIGHT_BYTES);
    layer.quantised = allocate(MOST_TOKENS * kernel_input_size(&(KernelPlan){.type = BF16, N_INPUTS}));
    layer.inputs = allocate(MOST_TOKENS * N_INPUTS * sizeof(float));
    layer.ours = allocate(RESULT_BYTES);
    layer.theirs = allocate(RESULT_BYTES);
    for (size_t i = 0; i < MOST_TOKENS * N_INPUTS; i++)
        layer.inputs[i] = (float)random_below(&random, 1 << 24) * 0x1p-23F - 1;
    for (size_t i = 0; i < N_ELEMENTS(types); i++) {
        bool is_wanted = argc == 5;

        for (int k = 5; k < argc; k++)
            is_wanted |= strcmp(argv[k], format_of(types[i]).name) == 0;
        if (is_wanted && live_ggml_has_type(types[i]))
            measure(&layer, strcmp(argv[2], "avx2") == 0 ? MIN(kernel_isa(), ISA_AVX2) : kernel_isa(),
                    format_of(types[i]), strtol(argv[3], NULL, 10), argv[4]);
    }
    return EXIT_SUCCESS;
}
