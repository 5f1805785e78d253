#include "client/llama/decode.h"

#include "base/error.h"

/* The rest of the graph still runs, and some ops assert on NaN. */
static uint32_t give_up(Product *product) {
    const Tensor *node = product->node;

    for (int64_t token = 0; token < node->ne[2]; token++)
        for (int64_t slot = 0; slot < node->ne[1]; slot++)
            memset((char *)node->data + (size_t)token * node->nb[2] + (size_t)slot * node->nb[1], 0,
                   (size_t)node->ne[0] * sizeof(float));
    return 0;
}

static uint32_t plan_round(void *job) {
    Product *product = job;
    Call *call = product->call;

    if (product->state == PRODUCT_ATTACHED) {
        int n_conversions = product_begin(product);

        if (n_conversions >= 0 && call->session->routing.most_rows > product->kernel.most_dot_rows) {
            error_describe("a top-k routing chose one expert twice for a token");
            call_fail(call);
        }
        if (call->failed)
            return give_up(product);
        expertd_count_op(call->session->client, EXPERTD_DECODE_OPS);
        product->state = PRODUCT_CONVERTING;
        if (n_conversions)
            return (uint32_t)n_conversions;
    }
    product->state = PRODUCT_MULTIPLYING;
    if (product_next_wave(product, SIZE_MAX, UINT32_MAX))
        return call->n_held * product->pieces_per_slice;
    return call->failed ? give_up(product) : 0;
}

static void do_piece(void *job, uint32_t piece) {
    const Product *product = job;

    if (product->state == PRODUCT_CONVERTING)
        product_convert(product, piece);
    else
        product_dot_piece(product, &product->call->held[piece / product->pieces_per_slice],
                          piece % product->pieces_per_slice);
}

static void on_every_thread(Tensor *node, int thread, int n_threads, void *job) {
    static const CrewWork work = {plan_round, do_piece};

    crew_join(&((Product *)job)->crew, &work, job);
}

void decode_attach(Product *product) {
    product->state = PRODUCT_ATTACHED;
    ggml_make_custom(product->call->runner.ggml, product->node, on_every_thread, product);
}

void decode_detach(Product *product) {
    if (product->state == PRODUCT_IDLE)
        return;
    /* Only nodes without parameters have a dot kernel. */
    product->node->op = product->call->runner.ggml->op_mul_mat_id;
    memset(product->node->op_params, 0, sizeof(product->node->op_params));
}
