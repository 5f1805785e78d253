#include "client/llama/compute/kernel.h"

#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "client/formats/gguf_types.h"
#include "client/kernels/trial.h"
#include "client/llama/notice.h"

/* The trial of ggml's own short cuts reaches well past the rows at which ggml changes its kernel. With so
 * many results, another order of rounding cannot go unnoticed. */
#define TRIAL_ROWS 16
#define TRIAL_OUTPUTS 256

typedef struct {
    int64_t op, weight_type, input_type, ne0, ne1;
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
} DotTrial;

static uint32_t next_random(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return *state >> 16;
}

static void fill(DotTrial *trial, const Kernel *kernel) {
    size_t n_inputs = (size_t)trial->weights.ne[0];
    uint32_t state = 1;

    /* Without bit 6, no byte can make a scale of any format infinite or NaN. */
    for (size_t i = 0; i < trial->weights.nb[1] * (size_t)trial->weights.ne[1]; i++)
        trial->matrix[i] = (char)(next_random(&state) & 0xBF);
    /* The divisor is no power of two, so that the inputs use all their bits. */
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

static bool multiply(DotTrial *trial, int type, const void *inputs, uint32_t n_rows, float *results) {
    OneExpert op;
    Tensor *node =
        one_expert_init(&op, trial->runner->ggml, &trial->node, trial->matrix, type, inputs, n_rows, results);

    return runner_run(trial->runner, &node, 1) == STATUS_SUCCESS;
}

static bool ggml_agrees(DotTrial *trial, uint32_t n_rows) {
    size_t size = n_rows * (size_t)trial->weights.ne[1] * sizeof(float);

    return multiply(trial, TYPE_F32, trial->inputs, n_rows, trial->expected) &&
           memcmp((void *)trial->expected, (void *)trial->got, size) == 0;
}

static bool dot_agrees(DotTrial *trial, const Kernel *kernel, uint32_t n_rows) {
    const Tensor *weights = &trial->weights;
    size_t row = n_rows - 1, n_outputs = (size_t)weights->ne[1];

    for (size_t i = 0; i < n_outputs; i++)
        kernel->dot((int)weights->ne[0], &trial->got[row * n_outputs + i], 0,
                    trial->matrix + i * weights->nb[1], 0, trial->converted + row * trial->converted_row, 0,
                    1);
    return ggml_agrees(trial, n_rows);
}

/* Returns false if converting the input beforehand changes the result. */
static bool try_out(DotTrial *trial, Kernel *kernel) {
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
    return (Kernel){.plan.type = node->src[0]->type, .input_type = node->src[1]->type};
}

static Kernel with_dot(const Runner *runner, const Tensor *node) {
    TraitsOf traits_of = runner->ggml->traits_of;
    const CpuTraits *traits = traits_of ? traits_of(node->src[0]->type) : NULL;

    if (!traits || !traits->vec_dot || node->src[1]->type != TYPE_F32)
        return without_short_cuts(node);

    Kernel kernel = {.input_type = traits->vec_dot_type, .dot = traits->vec_dot};
    if (kernel.input_type != TYPE_F32 && !(kernel.convert = traits_of(kernel.input_type)->from_float))
        return without_short_cuts(node);
    return kernel;
}

static Kernel find_short_cuts(const Runner *runner, const Tensor *node) {
    Kernel kernel = with_dot(runner, node);

    if (!kernel.dot)
        return kernel;

    DotTrial trial = {.runner = runner, .node = tensor_copy(node), .weights = tensor_copy(node->src[0])};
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

static bool multiply_with_ggml(void *userdata, const Product *product) {
    const NodeOnTrial *live = userdata;
    Tensor model = tensor_copy(live->node), weights = tensor_copy(model.src[0]);
    OneExpert op;

    weights.ne[0] = (int64_t)product->n_inputs;
    weights.ne[1] = (int64_t)product->n_outputs;
    model.src[0] = &weights;

    Tensor *node = one_expert_init(&op, live->runner->ggml, &model, product->weights, TYPE_F32,
                                   product->inputs, product->n_rows, product->outputs);
    return runner_run(live->runner, &node, 1) == STATUS_SUCCESS;
}

static bool multiply_dense_from(const NodeOnTrial *live, const Product *product, size_t first_output) {
    const Ggml *ggml = live->runner->ggml;
    int type = live->node->src[0]->type;
    int64_t n_inputs = (int64_t)product->n_inputs, n_outputs = (int64_t)(product->n_outputs - first_output);
    Tensor weights =
        ggml_tensor_over(ggml, type, n_inputs, n_outputs, 1,
                         (const char *)product->weights + first_output * ggml->row_size(type, n_inputs));
    Tensor inputs = ggml_tensor_over(ggml, TYPE_F32, n_inputs, product->n_rows, 1, product->inputs);
    Tensor node = ggml_tensor_over(ggml, TYPE_F32, (int64_t)product->n_outputs, product->n_rows, 1,
                                   product->outputs + first_output);

    node.ne[0] = n_outputs;
    node.op = ggml->op_mul_mat;
    memcpy(node.op_params, live->node->op_params, sizeof(node.op_params));
    node.src[0] = &weights;
    node.src[1] = &inputs;
    return runner_run(live->runner, &(Tensor *){&node}, 1) == STATUS_SUCCESS;
}

/* If the node has an odd number of outputs, most results come from a product that ends as oddly. */
static bool multiply_dense_with_ggml(void *userdata, const Product *product) {
    const NodeOnTrial *live = userdata;
    size_t missing = -(size_t)live->node->ne[0] % KERNEL_OUTPUTS;

    return multiply_dense_from(live, product, 0) && (!missing || multiply_dense_from(live, product, missing));
}

Isa kernel_allowed_isa(void) {
    const char *setting = getenv("EXPERTD_KERNELS");

    if (!setting || !*setting || strcmp(setting, "1") == 0)
        return kernel_isa();
    if (strcasecmp(setting, "avx2") == 0)
        return MIN(kernel_isa(), ISA_AVX2);
    if (strcmp(setting, "0") != 0)
        NOTICE_ONCE("EXPERTD_KERNELS must be 0, 1 or avx2, not '%s'; using ggml's kernels", setting);
    return ISA_NONE;
}

static Isa allowed_isa(const Runner *runner, const Tensor *node) {
    bool takes_rows = kernel_takes_any_row(node->src[0]->type) || with_dot(runner, node).convert;

    return node->src[1]->type == TYPE_F32 && takes_rows ? kernel_allowed_isa() : ISA_NONE;
}

static Kernel discover(const Runner *runner, const Tensor *node) {
    const Tensor *weights = node->src[0];
    Reference reference = {multiply_with_ggml, &(NodeOnTrial){runner, node}};
    KernelPlan plan = kernel_trial(allowed_isa(runner, node), weights->type, (size_t)weights->ne[0],
                                   (size_t)weights->ne[1], ALL_CHAINS, &reference);
    Kernel kernel = plan.many ? with_dot(runner, node) : find_short_cuts(runner, node);

    kernel.plan = plan;
    if (!kernel.convert && !kernel_takes_any_row(plan.type))
        kernel.plan.few = CHAIN_NONE;
    return kernel;
}

static Kernel discover_dense(const Runner *runner, const Tensor *node) {
    const Tensor *weights = node->src[0];
    Reference reference = {multiply_dense_with_ggml, &(NodeOnTrial){runner, node}};
    Kernel kernel = with_dot(runner, node);

    kernel.plan = kernel_trial(allowed_isa(runner, node), weights->type, (size_t)weights->ne[0],
                               KERNEL_OUTPUTS, ALL_CHAINS, &reference);
    return kernel;
}

Kernel kernels_get(Kernels *kernels, const Runner *runner, const Tensor *node) {
    const Tensor *weights = node->src[0];
    bool is_dense = node->op == runner->ggml->op_mul_mat;
    MatmulShape shape = {node->op, weights->type, node->src[1]->type, weights->ne[0],
                         is_dense ? weights->ne[1] % KERNEL_OUTPUTS : weights->ne[1]};

    memcpy(shape.params, node->op_params, sizeof(shape.params));
    for (size_t i = 0; i < kernels->n_known; i++)
        if (memcmp(&kernels->known[i].shape, &shape, sizeof(shape)) == 0)
            return kernels->known[i].kernel;

    if (!RESERVE(kernels->known, kernels->capacity, kernels->n_known + 1))
        return without_short_cuts(node);
    kernels->known[kernels->n_known] =
        (struct KnownKernel){shape, is_dense ? discover_dense(runner, node) : discover(runner, node)};
    return kernels->known[kernels->n_known++].kernel;
}

void kernel_note_use(int type_number, Isa isa, KernelUse how) {
    RunStats *stats = notice_run_stats();
    uint32_t number = (uint32_t)type_number;
    TypeUse *use = &stats->types[MIN(number, N_ELEMENTS(stats->types) - 1)];
    atomic_bool *flag = &use->seen[how];
    GgufType type = gguf_type(number);

    if (*flag)
        return;
    text_copy_plain(use->name, sizeof(use->name), *type.name ? type.name : "others");
    if (how == USE_OWN)
        text_copy_plain(stats->instructions, sizeof(stats->instructions), kernel_isa_name(isa));
    *flag = true;
}

void kernels_deinit(Kernels *kernels) {
    for (size_t i = 0; i < kernels->n_known; i++)
        kernel_plan_deinit(&kernels->known[i].kernel.plan);
    free(kernels->known);
}
