#include "client/mx/tool/case.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "client/formats/numbers.h"
#include "client/mx/tool/choice.h"

typedef struct {
    SafetensorsFile file;
    expertd_mx_weights weights;
    float *widened; /* the scales of row-major weights */
    expertd_mx_call call;
    SafeTensor output;
} Case;

static size_t count_blocks(const expertd_mx_weights *weights) {
    return weights->hidden / 128 * (weights->intermediate / 128);
}

static int find_rows(Case *given, const char *weight, const char *scale, TensorShape shape, float *scales,
                     expertd_mx_matrix *ret) {
    Numbers stored;
    int r = safetensors_expect(&given->file, weight, "F8_E4M3", &shape, &ret->elements);

    if (r == 0)
        r = numbers_expect_scales(&given->file, scale,
                                  &(TensorShape){2, {shape.dims[0] / 128, shape.dims[1] / 128}}, &stored);
    if (r == 0)
        numbers_widen(stored, count_blocks(&given->weights), scales);
    ret->scales = scales;
    return r;
}

static int find_matrix(Case *given, size_t number, expertd_mx_matrix *ret) {
    const expertd_mx_weights *sizes = &given->weights;
    const char *weight = (const char *[]){"gate_weight", "up_weight", "down_weight"}[number];
    const char *scale = (const char *[]){"gate_scale", "up_scale", "down_scale"}[number];
    uint64_t h = sizes->hidden, i = sizes->intermediate;
    bool down = ret == &sizes->down;

    if (sizes->layout == EXPERTD_MX_ROW_MAJOR)
        return find_rows(given, weight, scale, (TensorShape){2, {down ? h : i, down ? i : h}},
                         given->widened + number * count_blocks(sizes), ret);

    TensorShape elements =
        down ? (TensorShape){4, {128, i / 512, h, 4}} : (TensorShape){6, {128, h / 512, i / 512, 4, 128, 4}};
    TensorShape native =
        down ? (TensorShape){3, {16, i / 512, h}} : (TensorShape){5, {16, h / 512, i / 512, 4, 128}};
    TensorShape compact = {2, {(down ? i : h) / 128, (down ? h : i) / 128}};
    int r = safetensors_expect(&given->file, weight, "F8_E4M3", &elements, &ret->elements);
    return r < 0 ? r
                 : safetensors_expect(&given->file, scale, "U8",
                                      sizes->layout == EXPERTD_MX_COMPACT ? &compact : &native, &ret->scales);
}

static int find_layout(Case *given) {
    const SafetensorsFile *file = &given->file;
    const SafeTensor *gate = safetensors_find(file, "gate_weight"), *up = safetensors_find(file, "up_weight"),
                     *scale = safetensors_find(file, "gate_scale");
    const char *compact = safetensors_metadata(file, "compact_scales");
    int r = compact ? choose("compact_scales", compact, "false true") : scale && scale->shape.n_dims == 2;

    if (r < 0)
        return r;
    if (!gate)
        return fail(ENOENT, "%s has no tensor gate_weight", file->path);

    const uint64_t *dims = gate->shape.dims;
    bool has_rows = gate->shape.n_dims == 2 && (!up || up->shape.n_dims == 2);
    if (!gate->size || (has_rows ? (dims[0] | dims[1]) % 128 : gate->shape.n_dims != 6))
        return fail(EINVAL, "%s: gate_weight has the shape %s, not %s", file->path,
                    shape_text(&gate->shape).text,
                    has_rows ? "two multiples of 128" : "[128, H/512, I/512, 4, 128, 4]");
    if (!has_rows) {
        given->weights =
            (expertd_mx_weights){r ? EXPERTD_MX_COMPACT : EXPERTD_MX_NATIVE, 512 * dims[1], 512 * dims[2]};
        return 0;
    }
    given->weights = (expertd_mx_weights){EXPERTD_MX_ROW_MAJOR, dims[1], dims[0]};
    given->widened = calloc(3 * count_blocks(&given->weights), sizeof(float));
    return given->widened ? 0 : fail_no_memory();
}

static int find_call(Case *given) {
    const SafetensorsFile *file = &given->file;
    size_t hidden = given->weights.hidden, row_bytes = expertd_mx_row_bytes(hidden);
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

    TensorShape shape = input->shape;
    if (shape.n_dims < 2 || shape.n_dims > 3 || shape.dims[shape.n_dims - 1] < row_bytes)
        return fail(EINVAL, "%s: hidden has the shape %s, not [B, S, %zu] or [T, %zu], or wider", file->path,
                    shape_text(&shape).text, row_bytes, row_bytes);

    expertd_mx_call *call = &given->call;
    uint64_t *width = &shape.dims[shape.n_dims - 1];
    *call = (expertd_mx_call){input->size / *width, .row_bytes = *width, .activation = activation,
                              .output_type = type};
    *width = hidden;
    given->output = (SafeTensor){"output", number_type_name(type), shape,
                                 .size = call->n_tokens * hidden * (type == EXPERTD_MX_F32 ? 4 : 2)};

    Numbers addend = {0};
    int r = safetensors_expect(file, "hidden", "F8_E4M3", &input->shape, &call->input);
    if (r == 0 && routed)
        r = numbers_expect(file, routed->name, &shape, &addend);
    call->routed = addend.data;
    call->routed_type = (expertd_mx_type)addend.type;
    return r;
}

static int compute(expertd_mx_engine *engine, Case *given) {
    expertd_mx_weights *weights = &given->weights;
    expertd_mx_matrix *matrices[] = {&weights->gate, &weights->up, &weights->down};
    expertd_mx_call *call = &given->call;
    int r = find_layout(given);

    for (size_t m = 0; r == 0 && m < N_ELEMENTS(matrices); m++)
        r = find_matrix(given, m, matrices[m]);
    if (r == 0)
        r = find_call(given);
    if (r < 0)
        return r;
    call->workspace_bytes =
        expertd_mx_mlp_workspace(engine, call->n_tokens, weights->hidden, weights->intermediate);
    call->workspace = malloc(call->workspace_bytes + 1);
    call->output = malloc(given->output.size + 1);
    if (!call->workspace || !call->output)
        return fail_no_memory();
    return expertd_mx_mlp(engine, weights, call) < 0
               ? fail(EINVAL, "%s: %s", given->file.path, expertd_mx_error())
               : 0;
}

static bool is_same_file(const char *first, const char *second) {
    struct stat a, b;

    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

int case_run(expertd_mx_engine *engine, const char *path, const char *output_path) {
    Case given = {0};
    int r = safetensors_open(&given.file, path);

    if (r == 0 && is_same_file(path, output_path))
        r = fail(EEXIST, "will not overwrite the input, %s", path);
    if (r == 0)
        r = compute(engine, &given);
    if (r == 0)
        r = safetensors_write(output_path, &given.output, given.call.output);
    free(given.call.workspace);
    free(given.call.output);
    free(given.widened);
    safetensors_close(&given.file);
    return r;
}
