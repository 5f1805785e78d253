#include "tests/kernels/live_ggml.h"

#include <dlfcn.h>
#include <err.h>
#include <ggml-cpu.h>
#include <stdlib.h>

#include "base/macros.h"

LiveGgml live_ggml_open(const char *library, int n_threads) {
    ggml_backend_reg_t registry = library ? ggml_backend_load(library) : ggml_backend_reg_by_name("CPU");

    if (!registry)
        errx(EXIT_FAILURE, "ggml has no CPU backend in %s", library ? library : "this program");

    ggml_backend_t backend = ggml_backend_dev_init(ggml_backend_reg_dev_get(registry, 0), NULL);
    ggml_backend_set_n_threads_t set_threads =
        (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(registry,
                                                                        "ggml_backend_set_n_threads");
    set_threads(backend, n_threads);

    __typeof__(ggml_get_type_traits_cpu) *traits_of =
        dlsym(dlopen(library, RTLD_NOW), "ggml_get_type_traits_cpu");
    return (LiveGgml){backend, .set_threads = set_threads,
                      .quantise_query = traits_of(GGML_TYPE_Q8_0)->from_float,
                      .takes_cells = dlsym(RTLD_DEFAULT, "ggml_flash_attn_ext_rows")};
}

bool live_ggml_has_type(int type) {
    return type < GGML_TYPE_COUNT;
}

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 16 * KIB, .no_alloc = true});
}

static struct ggml_tensor *over(struct ggml_tensor *tensor, const void *data) {
    tensor->data = (void *)data;
    return tensor;
}

static void compute_and_free(const LiveGgml *live, struct ggml_context *context, struct ggml_tensor *node) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 8, false);

    ggml_build_forward_expand(graph, node);
    if (ggml_backend_graph_compute(live->backend, graph) != GGML_STATUS_SUCCESS)
        errx(EXIT_FAILURE, "ggml failed");
    ggml_free(context);
}

void live_ggml_multiply(const LiveGgml *live, const Product *product, int n_experts, int n_used,
                        const int32_t *ids) {
    struct ggml_context *context = new_context();
    int64_t n_inputs = (int64_t)product->n_inputs, n_outputs = (int64_t)product->n_outputs;
    struct ggml_tensor *node = ggml_mul_mat_id(
        context,
        over(ggml_new_tensor_3d(context, live->type, n_inputs, n_outputs, n_experts), product->weights),
        over(ggml_new_tensor_3d(context, GGML_TYPE_F32, n_inputs, 1, product->n_rows), product->inputs),
        over(ggml_new_tensor_2d(context, GGML_TYPE_I32, n_used, product->n_rows), ids));

    compute_and_free(live, context, over(node, product->outputs));
}

static bool multiply_one_expert(void *live, const Product *product) {
    int32_t *ids = calloc(product->n_rows, sizeof(*ids));

    if (!ids)
        return false;
    live_ggml_multiply(live, product, 1, 1, ids);
    free(ids);
    return true;
}

Reference live_ggml_reference(LiveGgml *live) {
    return (Reference){multiply_one_expert, live};
}

static struct ggml_tensor *viewing(struct ggml_tensor *tensor, View view) {
    tensor->nb[1] = view.row;
    tensor->nb[2] = view.head;
    tensor->nb[3] = view.sequence;
    return over(tensor, view.data);
}

bool live_ggml_attend(void *userdata, const Attention *problem) {
    const LiveGgml *live = userdata;
    struct ggml_context *context = new_context();
    int64_t n_groups = problem->n_heads / problem->group, n_sequences = problem->n_sequences;
    struct ggml_tensor *node = ggml_flash_attn_ext(
        context,
        ggml_new_tensor_4d(context, GGML_TYPE_F32, problem->key_size, problem->n_tokens, problem->n_heads,
                           n_sequences),
        ggml_new_tensor_4d(context, problem->key_type, problem->key_size, problem->n_cells, n_groups,
                           n_sequences),
        ggml_new_tensor_4d(context, problem->value_type, problem->value_size, problem->n_cells, n_groups,
                           n_sequences),
        ggml_new_tensor_4d(context, GGML_TYPE_F16, problem->n_positions, problem->n_tokens, 1, n_sequences),
        problem->scale, 0, problem->soft_cap);
    const View views[] = {problem->queries, problem->keys, problem->values, problem->mask};

    for (size_t i = 0; i < N_ELEMENTS(views); i++)
        viewing(node->src[i], views[i]);
    if (problem->sinks)
        ggml_flash_attn_ext_add_sinks(
            node, over(ggml_new_tensor_1d(context, GGML_TYPE_F32, problem->n_heads), problem->sinks));
    /* Only newer headers have a function for this. */
    if (problem->cells.data)
        node->src[5] = viewing(ggml_new_tensor_2d(context, GGML_TYPE_I32, problem->n_positions, n_sequences),
                               (View){problem->cells.data, problem->cells.sequence});
    live->set_threads(live->backend, (int)problem->user_threads);
    compute_and_free(live, context, over(node, problem->outputs));
    return true;
}

void live_ggml_on_every_thread(const LiveGgml *live, ggml_custom_op_t function, void *userdata) {
    struct ggml_context *context = new_context();
    struct ggml_tensor *node =
        ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, function, GGML_N_TASKS_MAX, userdata);
    float unused;

    compute_and_free(live, context, over(node, &unused));
}
