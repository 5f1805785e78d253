#include "client/llama/compute/kernel.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/macros.h"

#define TRIAL_ROWS 16
#define TRIAL_OUTPUTS 256

typedef struct {
    int64_t weight_type, input_type, ne0, ne1;
    int32_t params[N_OP_PARAMS]; /* Hints of precision, which this build may or may not follow. */
} MatmulShape;

struct KnownKernel {
    MatmulShape shape;
    Kernel kernel;
};

typedef struct {
    const Runner *runner;
    Tensor node, weights;
    char *matrix, *converted;
    float *inputs, *expected, *got;
    size_t converted_row;
} Trial;

static uint32_t next_random(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return *state >> 16;
}

static void fill(Trial *trial, const Kernel *kernel) {
    size_t n_inputs = (size_t)trial->weights.ne[0];
    uint32_t state = 1;

    /* Without bit 6, no byte can make a scale of any format infinite or NaN. */
    for (size_t i = 0; i < trial->weights.nb[1] * (size_t)trial->weights.ne[1]; i++)
        trial->matrix[i] = (char)(next_random(&state) & 0xBF);
    for (size_t i = 0; i < TRIAL_ROWS * n_inputs; i++)
        trial->inputs[i] = (float)next_random(&state) / 30011.0F - 1;
    for (size_t row = 0; row < TRIAL_ROWS; row++) {
        char *to = trial->converted + row * trial->converted_row;

        if (kernel->convert)
            kernel->convert(trial->inputs + row * n_inputs, to, (int64_t)n_inputs);
        else
            memcpy(to, trial->inputs + row * n_inputs, trial->converted_row);
    }
}

static bool multiply(Trial *trial, int type, const void *inputs, uint32_t n_rows, float *results) {
    OneExpert op;
    Tensor *node =
        one_expert_init(&op, trial->runner->ggml, &trial->node, trial->matrix, type, inputs, n_rows, results);

    return runner_run(trial->runner, &node, 1) == STATUS_SUCCESS;
}

static bool ggml_agrees(Trial *trial, uint32_t n_rows) {
    size_t size = n_rows * (size_t)trial->weights.ne[1] * sizeof(float);

    return multiply(trial, TYPE_F32, trial->inputs, n_rows, trial->expected) &&
           memcmp((void *)trial->expected, (void *)trial->got, size) == 0;
}

static bool dot_agrees(Trial *trial, const Kernel *kernel, uint32_t n_rows) {
    const Tensor *weights = &trial->weights;
    size_t row = n_rows - 1, n_outputs = (size_t)weights->ne[1];

    for (size_t i = 0; i < n_outputs; i++)
        kernel->dot((int)weights->ne[0], &trial->got[row * n_outputs + i], 0,
                    trial->matrix + i * weights->nb[1], 0, trial->converted + row * trial->converted_row, 0,
                    1);
    return ggml_agrees(trial, n_rows);
}

/* Returns false if converting the input beforehand changes the result. */
static bool try_out(Trial *trial, Kernel *kernel) {
    fill(trial, kernel);
    while (kernel->most_dot_rows < MOST_DOT_ROWS && dot_agrees(trial, kernel, kernel->most_dot_rows + 1))
        kernel->most_dot_rows++;
    for (uint32_t n_rows = 1; n_rows <= TRIAL_ROWS; n_rows *= 4)
        if (!multiply(trial, kernel->input_type, trial->converted, n_rows, trial->got) ||
            !ggml_agrees(trial, n_rows))
            return false;
    return true;
}

static Kernel without_short_cuts(const Tensor *node) {
    return (Kernel){.input_type = node->src[1]->type};
}

static Kernel discover(const Runner *runner, const Tensor *node) {
    TraitsOf traits_of = runner->ggml->traits_of;
    const CpuTraits *traits = traits_of ? traits_of(node->src[0]->type) : NULL;

    if (!traits || !traits->vec_dot || node->src[1]->type != TYPE_F32)
        return without_short_cuts(node);

    Kernel kernel = {.input_type = traits->vec_dot_type, .dot = traits->vec_dot};
    if (kernel.input_type != TYPE_F32 && !(kernel.convert = traits_of(kernel.input_type)->from_float))
        return without_short_cuts(node);

    Trial trial = {.runner = runner, .node = *node, .weights = *node->src[0]};
    size_t n_inputs = (size_t)trial.weights.ne[0],
           n_outputs = MIN((size_t)trial.weights.ne[1], TRIAL_OUTPUTS);
    trial.node.src[0] = &trial.weights;
    trial.weights.ne[1] = (int64_t)n_outputs;
    trial.converted_row = runner->ggml->row_size(kernel.input_type, trial.weights.ne[0]);
    trial.matrix = malloc(n_outputs * trial.weights.nb[1]);
    trial.converted = calloc(TRIAL_ROWS, trial.converted_row);
    trial.inputs = calloc(TRIAL_ROWS * (n_inputs + 2 * n_outputs), sizeof(float));
    bool sound = trial.matrix && trial.converted && trial.inputs;
    if (sound) {
        trial.expected = trial.inputs + TRIAL_ROWS * n_inputs;
        trial.got = trial.expected + TRIAL_ROWS * n_outputs;
        sound = try_out(&trial, &kernel);
    }
    free(trial.matrix);
    free(trial.converted);
    free(trial.inputs);
    return sound ? kernel : without_short_cuts(node);
}

Kernel kernels_get(Kernels *kernels, const Runner *runner, const Tensor *node) {
    const Tensor *weights = node->src[0];
    MatmulShape shape = {weights->type, node->src[1]->type, weights->ne[0], weights->ne[1]};

    memcpy(shape.params, node->op_params, sizeof(shape.params));
    for (size_t i = 0; i < kernels->n_known; i++)
        if (memcmp(&kernels->known[i].shape, &shape, sizeof(shape)) == 0)
            return kernels->known[i].kernel;

    Kernel kernel = discover(runner, node);
    if (RESERVE(kernels->known, kernels->capacity, kernels->n_known + 1))
        kernels->known[kernels->n_known++] = (struct KnownKernel){shape, kernel};
    return kernel;
}

void kernels_deinit(Kernels *kernels) {
    free(kernels->known);
}
