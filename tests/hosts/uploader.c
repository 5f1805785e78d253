/* Sends a model's experts to a GPU in the ways that llama.cpp's programs do not show by themselves.
 *
 *     uploader whole MODEL   multiply by each matrix through a scheduler that has no copy callback
 *     uploader runs MODEL    upload runs of experts with padding, as older schedulers do, and read them back
 *     uploader stream MODEL  upload all experts and do nothing else
 *
 * Each line of standard input starts a pass over the model. A pass prints a hash of what the GPU gave back,
 * the bytes of experts that it sent, and its seconds. */
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <inttypes.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define MOST_MATRICES 512
#define N_TOKENS 32
#define RUN_LENGTH 5
#define PADDING_BYTES 512

typedef struct {
    ggml_backend_t gpu, cpu;
    struct ggml_tensor *matrices[MOST_MATRICES];
    size_t n_matrices;
    ggml_backend_buffer_t buffer; /* on the GPU, with room for any of them */
    char *returned;
    uint64_t hash, bytes;
} Uploader;

static _Noreturn void die(const char *why) {
    fprintf(stderr, "uploader: %s\n", why);
    _exit(EXIT_FAILURE);
}

static bool note_matrix(struct ggml_tensor *node, bool ask, void *userdata) {
    Uploader *uploader = userdata;

    if (node->op == GGML_OP_MUL_MAT_ID && uploader->n_matrices < MOST_MATRICES)
        uploader->matrices[uploader->n_matrices++] = node->src[0];
    return false;
}

/* llama.cpp shows a model's tensors only in a graph, so one token is decoded on the CPU. */
static struct llama_model *find_matrices(Uploader *uploader, const char *path) {
    struct llama_model_params model_params = llama_model_default_params();
    struct llama_context_params params = llama_context_default_params();

    model_params.devices = (ggml_backend_dev_t[]){NULL};
    model_params.use_extra_bufts = false;
    params.n_ctx = 256;
    params.n_threads = 1;
    params.cb_eval = note_matrix;
    params.cb_eval_user_data = uploader;

    struct llama_model *model = llama_model_load_from_file(path, model_params);
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    if (!context || llama_decode(context, llama_batch_get_one(&(llama_token){7}, 1)) != 0)
        die("cannot run the model");
    llama_free(context);
    return model;
}

static struct ggml_tensor *multiply(struct ggml_context *context, struct ggml_tensor *matrix) {
    struct ggml_tensor *input = ggml_new_tensor_3d(context, GGML_TYPE_F32, matrix->ne[0], 1, N_TOKENS);
    struct ggml_tensor *ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, matrix->ne[2] / N_TOKENS, N_TOKENS);
    struct ggml_tensor *product = ggml_mul_mat_id(context, matrix, input, ids);

    ggml_set_input(input);
    ggml_set_input(ids);
    ggml_set_output(product);
    return product;
}

static void take_back(Uploader *uploader, const struct ggml_tensor *tensor, size_t offset, size_t size) {
    ggml_backend_tensor_get(tensor, uploader->returned, offset, size);
    uploader->hash = XXH3_64bits_withSeed(uploader->returned, size, uploader->hash);
}

static void send_whole(Uploader *uploader, struct ggml_context *context, struct ggml_tensor *matrix) {
    ggml_backend_sched_t scheduler =
        ggml_backend_sched_new((ggml_backend_t[]){uploader->gpu, uploader->cpu}, NULL, 2, 64, false, true);
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 8, false);
    struct ggml_tensor *product = multiply(context, matrix), *input = product->src[1], *ids = product->src[2];

    ggml_build_forward_expand(graph, product);
    if (!ggml_backend_sched_alloc_graph(scheduler, graph))
        die("cannot allocate a graph");
    for (int64_t i = 0; i < ggml_nelements(input); i++)
        ((float *)input->data)[i] = (float)(i % 13 - 6);
    for (int32_t i = 0; i < ggml_nelements(ids); i++)
        ((int32_t *)ids->data)[i] = i;
    if (ggml_backend_sched_graph_compute(scheduler, graph) != GGML_STATUS_SUCCESS)
        die("cannot compute a graph");
    take_back(uploader, product, 0, ggml_nbytes(product));
    uploader->bytes += ggml_nbytes(matrix);
    ggml_backend_sched_free(scheduler);
}

static struct ggml_tensor *copy_on_gpu(Uploader *uploader, struct ggml_context *context,
                                       const struct ggml_tensor *matrix) {
    struct ggml_tensor *copy = ggml_dup_tensor(context, matrix);

    ggml_backend_tensor_alloc(uploader->buffer, copy, ggml_backend_buffer_get_base(uploader->buffer));
    return copy;
}

/* One expert is left out after each run. */
static void send_runs(Uploader *uploader, struct ggml_context *context, struct ggml_tensor *matrix) {
    struct ggml_tensor *copy = copy_on_gpu(uploader, context, matrix);
    size_t size = RUN_LENGTH * matrix->nb[2], step = size + matrix->nb[2];

    for (size_t at = 0; at + step <= ggml_nbytes(matrix); at += step)
        ggml_backend_tensor_set_async(uploader->gpu, copy, (char *)matrix->data + at, at,
                                      size + PADDING_BYTES);
    ggml_backend_synchronize(uploader->gpu);
    for (size_t at = 0; at + step <= ggml_nbytes(matrix); at += step) {
        take_back(uploader, copy, at, size);
        uploader->bytes += size;
    }
}

static void send_all(Uploader *uploader, struct ggml_context *context, struct ggml_tensor *matrix) {
    ggml_backend_tensor_set_async(uploader->gpu, copy_on_gpu(uploader, context, matrix), matrix->data, 0,
                                  ggml_nbytes(matrix));
    ggml_backend_synchronize(uploader->gpu);
    uploader->bytes += ggml_nbytes(matrix);
}

static void pass(Uploader *uploader, const char *mode) {
    size_t memory =
        uploader->n_matrices * (8 * ggml_tensor_overhead() + ggml_graph_overhead_custom(8, false));
    struct ggml_context *context = ggml_init((struct ggml_init_params){memory, NULL, true});
    int64_t start = ggml_time_us();

    uploader->hash = uploader->bytes = 0;
    /* A scheduler places every node of a batch before it runs the first. */
    for (size_t i = 0; i < uploader->n_matrices; i++)
        if (!ggml_backend_offload_op(uploader->gpu, multiply(context, uploader->matrices[i])))
            die("the GPU declines a matrix");
    for (size_t i = 0; i < uploader->n_matrices; i++)
        if (strcmp(mode, "whole") == 0)
            send_whole(uploader, context, uploader->matrices[i]);
        else if (strcmp(mode, "runs") == 0)
            send_runs(uploader, context, uploader->matrices[i]);
        else
            send_all(uploader, context, uploader->matrices[i]);
    printf("%016" PRIx64 " %" PRIu64 " %f\n", uploader->hash, uploader->bytes,
           (double)(ggml_time_us() - start) / 1e6);
    fflush(stdout);
    ggml_free(context);
}

static void stay_silent(enum ggml_log_level level, const char *text, void *userdata) {}

int main(int argc, char **argv) {
    static Uploader uploader;
    size_t largest = 1;

    if (argc != 3)
        die("usage: uploader whole|runs|stream MODEL");
    llama_log_set(stay_silent, NULL);
    ggml_backend_load_all_from_path(getenv("LLAMA_GPU_BIN"));
    llama_backend_init();

    struct llama_model *model = find_matrices(&uploader, argv[2]);
    for (size_t i = 0; i < uploader.n_matrices; i++)
        if (ggml_nbytes(uploader.matrices[i]) > largest)
            largest = ggml_nbytes(uploader.matrices[i]);

    uploader.gpu = ggml_backend_init_by_name("Vulkan0", NULL);
    uploader.cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!uploader.gpu || !(uploader.buffer = ggml_backend_alloc_buffer(uploader.gpu, largest)) ||
        !(uploader.returned = malloc(largest)))
        die("there is no Vulkan device with enough memory");
    ggml_backend_buffer_set_usage(uploader.buffer, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    ggml_backend_buffer_clear(uploader.buffer, 0);
    while (getchar() == '\n')
        pass(&uploader, argv[1]);
    ggml_backend_buffer_free(uploader.buffer);
    ggml_backend_free(uploader.gpu);
    llama_model_free(model);
    return 0;
}
