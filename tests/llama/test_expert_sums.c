/* The one node for a token's weighted sum, in graphs that ggml's own allocator has laid out. */
#include <ggml-alloc.h>

#include "client/llama/compute/expert_sums.h"
#include "tests/kernels/kernel_testing.h"

typedef struct {
    int64_t length, n_experts, n_tokens;
    bool reads_partial_sum, is_backwards;
} Shape;

typedef struct {
    struct ggml_context *context;
    struct ggml_cgraph *graph;
    ggml_gallocr_t allocator;
    struct ggml_tensor *experts, *weights, *total;
} Layer;

/* Unless the shape says otherwise, these are llama.cpp's nodes. */
static Layer layer_new(const LiveGgml *live, Shape shape) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
    Layer layer = {context, ggml_new_graph(context),
                   ggml_gallocr_new(ggml_backend_get_default_buffer_type(live->backend)),
                   ggml_new_tensor_3d(context, GGML_TYPE_F32, shape.length, shape.n_experts, shape.n_tokens),
                   ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, shape.n_experts, shape.n_tokens)};
    struct ggml_tensor *product = ggml_mul(context, layer.experts, layer.weights), *rows[16] = {0},
                       *partial = NULL;

    /* This keeps the total off the weights, as llama.cpp's other tensors happen to. */
    ggml_set_output(layer.weights);
    for (int64_t i = 0; i < shape.n_experts; i++) {
        size_t row = (size_t)(shape.is_backwards ? shape.n_experts - 1 - i : i);

        rows[i] = ggml_view_2d(context, product, shape.length, shape.n_tokens, product->nb[2],
                               row * product->nb[1]);
        ggml_build_forward_expand(layer.graph, rows[i]);
    }
    layer.total = rows[0];
    for (int64_t i = 1; i < shape.n_experts; i++) {
        layer.total = ggml_add(context, layer.total, rows[i]);
        partial = partial ? partial : layer.total;
    }
    layer.total = ggml_add(context, layer.total, shape.reads_partial_sum ? partial : rows[0]);
    ggml_build_forward_expand(layer.graph, layer.total);
    assert_true(ggml_gallocr_alloc_graph(layer.allocator, layer.graph));
    return layer;
}

static void fill(uint64_t *random, struct ggml_tensor *tensor) {
    static const float sizes[] = {1, 1, 1, 1, 1, 1e-40F, 0, 1e18F};

    for (int64_t i = 0; i < ggml_nelements(tensor); i++)
        ((float *)tensor->data)[i] =
            ((float)random_below(random, 1 << 24) * 0x1p-23F - 1) * PICK(random, sizes);
}

static void compute(const LiveGgml *live, const Layer *layer) {
    uint64_t random = 1;

    fill(&random, layer->experts);
    fill(&random, layer->weights);
    assert_int_equal(ggml_backend_graph_compute(live->backend, layer->graph), GGML_STATUS_SUCCESS);
}

/* Returns how many nodes were replaced. The results must be ggml's, also once those are put back. */
static size_t check(const LiveGgml *live, const Layer *layer) {
    Ggml ggml = {
        .op_add = GGML_OP_ADD, .op_mul = GGML_OP_MUL, .op_view = GGML_OP_VIEW, .op_custom = GGML_OP_CUSTOM};
    size_t size = ggml_nbytes(layer->total);
    Guarded expected = guarded_new(size);
    Replacements replacements = {0};

    compute(live, layer);
    memcpy(expected.bytes, layer->total->data, size);
    assert_true(replacements_begin(&replacements, (Graph *)layer->graph));
    expert_sums_attach(&replacements, &ggml, (Graph *)layer->graph);

    size_t n_replaced = replacements.n;
    for (int turn = 0; turn < 2; turn++) {
        memset(layer->total->data, 0xFF, size);
        compute(live, layer);
        assert_memory_equal(layer->total->data, expected.bytes, size);
        replacements_undo(&replacements);
    }
    scratch_deinit(&replacements.saved);
    guarded_free(expected);
    ggml_gallocr_free(layer->allocator);
    ggml_free(layer->context);
    return n_replaced;
}

static void one_node_gives_ggmls_bits(void **state) {
    LiveGgml live = open_backend();
    uint64_t random = 1;

    for (int i = 0; i < 60; i++) {
        Shape shape = {(int64_t)SUM_STEP * (1 + random_below(&random, 5)), 2 + random_below(&random, 9),
                       1 + random_below(&random, 9)};
        Layer layer = layer_new(&live, shape);

        live.set_threads(live.backend, 1 + i % 3);
        assert_int_equal(check(&live, &layer), shape.n_experts);
    }
    ggml_backend_free(live.backend);
}

static void other_graphs_are_left_to_ggml(void **state) {
    const Shape shapes[] = {
        {96, 4, 3}, {64, 1, 3}, {64, 4, 3, .reads_partial_sum = true}, {64, 4, 3, .is_backwards = true}};
    LiveGgml live = open_backend();

    for (size_t i = 0; i < N_ELEMENTS(shapes); i++) {
        Layer layer = layer_new(&live, shapes[i]);

        assert_int_equal(check(&live, &layer), 0);
    }
    ggml_backend_free(live.backend);
}

/* ggml may put the total there, as it has finished with the weights by then. */
static void a_total_over_the_weights_is_left_to_ggml(void **state) {
    LiveGgml live = open_backend();
    Layer layer = layer_new(&live, (Shape){64, 4, 3});

    layer.weights->data = layer.total->src[0]->data;
    assert_int_equal(check(&live, &layer), 0);
    ggml_backend_free(live.backend);
}

RUN_TESTS(TEST(one_node_gives_ggmls_bits), TEST(other_graphs_are_left_to_ggml),
          TEST(a_total_over_the_weights_is_left_to_ggml))
