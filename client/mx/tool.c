/* expertd-mlp: one case, from a safetensors file to another. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/options.h"
#include "client/formats/safetensors.h"
#include "client/mx/expertd-mx.h"

static const char usage[] =
    "Usage: expertd-mlp [OPTIONS...] IN.safetensors OUT.safetensors\n"
    "\n"
    "Run DeepSeek's MXFP8 MLP on the tensors of IN, and write the tensor `output` to OUT.\n"
    "\n"
    "  --threads N      default: one for each processor\n"
    "  --schedule NAME  auto, hoisted or streamed\n"
    "  --path NAME      auto, portable, avx2 or avx512\n";

static const char *const type_names[] = {"BF16", "F16", "F32"};

/* `names` has spaces between the choices, and | between the spellings of one. The first is the default. */
static int choose(const char *what, const char *value, const char *names) {
    int choice = 0;

    for (const char *name = names; value && *name; choice += *name == ' ', name += *name != '\0') {
        size_t length = strcspn(name, " |");

        if (strlen(value) == length && strncasecmp(value, name, length) == 0)
            return choice;
        name += length;
    }
    return value ? fail(EINVAL, "%s is '%s', not one of: %s", what, value, names) : 0;
}

static int find_matrix(const SafetensorsFile *file, const char *name, const expertd_mx_weights *sizes,
                       expertd_mx_matrix *ret) {
    uint64_t h = sizes->hidden, i = sizes->intermediate;
    bool down = strcmp(name, "down") == 0;
    TensorShape elements =
        down ? (TensorShape){4, {128, i / 512, h, 4}} : (TensorShape){6, {128, h / 512, i / 512, 4, 128, 4}};
    TensorShape native =
        down ? (TensorShape){3, {16, i / 512, h}} : (TensorShape){5, {16, h / 512, i / 512, 4, 128}};
    TensorShape compact = {2, {(down ? i : h) / 128, (down ? h : i) / 128}};
    char weight[32], scale[32];

    snprintf(weight, sizeof(weight), "%s_weight", name);
    snprintf(scale, sizeof(scale), "%s_scale", name);

    int r = safetensors_expect(file, weight, "F8_E4M3", &elements, &ret->elements);
    return r < 0 ? r
                 : safetensors_expect(file, scale, "U8",
                                      sizes->layout == EXPERTD_MX_COMPACT ? &compact : &native, &ret->scales);
}

static int find_weights(const SafetensorsFile *file, expertd_mx_weights *ret) {
    const SafeTensor *gate = safetensors_find(file, "gate_weight"),
                     *scale = safetensors_find(file, "gate_scale");
    const char *compact = safetensors_metadata(file, "compact_scales");
    int r = compact ? choose("compact_scales", compact, "false true") : scale && scale->shape.n_dims == 2;

    if (r < 0)
        return r;
    if (!gate)
        return fail(ENOENT, "%s has no tensor gate_weight", file->path);
    if (gate->shape.n_dims != 6 || !gate->size)
        return fail(EINVAL, "%s: gate_weight has the shape %s, not [128, H/512, I/512, 4, 128, 4]",
                    file->path, shape_text(&gate->shape).text);
    *ret = (expertd_mx_weights){r ? EXPERTD_MX_COMPACT : EXPERTD_MX_NATIVE, 512 * gate->shape.dims[1],
                                512 * gate->shape.dims[2]};
    r = find_matrix(file, "gate", ret, &ret->gate);
    if (r == 0)
        r = find_matrix(file, "up", ret, &ret->up);
    return r < 0 ? r : find_matrix(file, "down", ret, &ret->down);
}

/* `ret_shape` gets the output's shape. */
static int find_call(const SafetensorsFile *file, size_t hidden, expertd_mx_call *ret,
                     TensorShape *ret_shape) {
    const SafeTensor *input = safetensors_find(file, "hidden"),
                     *routed = safetensors_find(file, "routed_output");
    int activation = choose("activation", safetensors_metadata(file, "activation"),
                            "SiLU GELU GELU_Tanh_Approx Swish ReLU");
    int type = choose("output_dtype", safetensors_metadata(file, "output_dtype"),
                      "bfloat16|bf16 float16|f16|fp16 float32|f32|fp32");

    if (activation < 0 || type < 0)
        return -EINVAL;
    if (!input)
        return fail(ENOENT, "%s has no tensor hidden", file->path);
    if (input->shape.n_dims != 3 || input->shape.dims[2] < expertd_mx_row_bytes(hidden))
        return fail(EINVAL, "%s: hidden has the shape %s, not [B, S, %zu] or wider", file->path,
                    shape_text(&input->shape).text, expertd_mx_row_bytes(hidden));

    const uint64_t *dims = input->shape.dims;
    *ret = (expertd_mx_call){
        .n_tokens = dims[0] * dims[1], .row_bytes = dims[2], .activation = activation, .output_type = type};
    *ret_shape = (TensorShape){3, {dims[0], dims[1], hidden}};
    for (expertd_mx_type t = 0; routed && t < N_ELEMENTS(type_names); t++)
        if (strcmp(routed->type, type_names[t]) == 0)
            ret->routed_type = t;

    int r = safetensors_expect(file, "hidden", "F8_E4M3", &input->shape, &ret->input);
    return r < 0 || !routed ? r
                            : safetensors_expect(file, "routed_output", type_names[ret->routed_type],
                                                 ret_shape, &ret->routed);
}

static int write_output(const char *path, const expertd_mx_call *call, const TensorShape *shape,
                        size_t size) {
    char header[512];
    int length = snprintf(header, sizeof(header),
                          "{\"output\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[0,%zu]}}%8s",
                          type_names[call->output_type], shape_text(shape).text, size, "");
    uint64_t padded = align_down((uint64_t)length, 8), prefix = htole64(padded);

    return file_replace(
        path, (struct iovec[]){{&prefix, sizeof(prefix)}, {header, padded}, {call->output, size}}, 3);
}

static int run_case(expertd_mx_engine *engine, const SafetensorsFile *file, const char *output_path) {
    expertd_mx_weights weights = {0};
    expertd_mx_call call = {0};
    TensorShape shape;
    int r = find_weights(file, &weights);

    if (r == 0)
        r = find_call(file, weights.hidden, &call, &shape);
    if (r < 0)
        return r;

    size_t size = call.n_tokens * weights.hidden * (call.output_type == EXPERTD_MX_F32 ? 4 : 2);
    call.workspace_bytes =
        expertd_mx_mlp_workspace(engine, call.n_tokens, weights.hidden, weights.intermediate);
    call.workspace = malloc(call.workspace_bytes + 1);
    call.output = malloc(size + 1);
    if (!call.workspace || !call.output)
        r = fail_no_memory();
    else if (expertd_mx_mlp(engine, &weights, &call) < 0)
        r = fail(EINVAL, "%s: %s", file->path, expertd_mx_error());
    else
        r = write_output(output_path, &call, &shape, size);
    free(call.workspace);
    free(call.output);
    return r;
}

static int report(int status) {
    fprintf(stderr, "expertd-mlp: %s\n", error_text());
    return status;
}

static bool is_same_file(const char *first, const char *second) {
    struct stat a, b;

    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

int main(int argc, char **argv) {
    enum { THREADS, SCHEDULE, PATH, HELP };
    Option options[] = {{"threads", true}, {"schedule", true}, {"path", true}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 2);
    int schedule = choose("--schedule", options[SCHEDULE].value, "auto hoisted streamed");
    int path = choose("--path", options[PATH].value, "auto portable avx2 avx512");
    expertd_mx_engine *engine = NULL;
    uint64_t n_threads = 0;
    SafetensorsFile file;

    fd_reserve_standard();
    if (first < 0 || schedule < 0 || path < 0 || option_count(&options[THREADS], 1, 1024, &n_threads) < 0)
        return report(EXIT_USAGE);
    if (options[HELP].value)
        return fputs(usage, stdout) < 0;

    int r = safetensors_open(&file, argv[first]);
    if (r == 0 && is_same_file(argv[first], argv[first + 1]))
        r = fail(EEXIST, "will not overwrite the input, %s", argv[first]);
    if (r == 0 && expertd_mx_engine_new((unsigned)n_threads, path, schedule, &engine) < 0)
        r = fail(EINVAL, "%s", expertd_mx_error());
    if (r == 0)
        r = run_case(engine, &file, argv[first + 1]);
    expertd_mx_engine_free(engine);
    safetensors_close(&file);
    return r < 0 ? report(EXIT_FAILURE) : EXIT_SUCCESS;
}
