#include "client/llama/product.h"

#include <errno.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/bounds.h"

#define PIECE_BYTES (64 * KIB)
/* A cache line of results, so that threads do not write to the same one. */
#define OUTPUT_BLOCK 16
/* Weights are read once, from memory, and the processor's own prefetching stops at every 4 KiB. */
#define PREFETCH_DISTANCE (2 * KIB)

bool call_fail(Call *call) {
    if (!call->failed)
        text_copy_plain(call->cause, sizeof(call->cause), error_text());
    call->failed = true;
    return false;
}

bool product_request(Product *product) {
    Call *call = product->call;
    Routing *routing = &call->session->routing;
    uint32_t parts[MAX_PARTS], n_parts = product->n_opens;

    if (call->failed || !n_parts)
        return !call->failed;
    if (routing_read(routing, product->node->src[2], (uint32_t)product->node->src[0]->ne[2]) < 0)
        return call_fail(call);
    for (uint32_t i = 0; i < n_parts; i++)
        parts[i] = product[i].part;
    product->n_opens = 0;
    call->converted_from = NULL;

    expertd_request request = {
        .group = product->group,
        .n_experts = routing->n_experts,
        .experts = routing->experts,
        .n_parts = n_parts,
        .parts = parts,
        .n_tokens = routing->n_tokens,
        .uses = routing->n_tokens > 1 ? routing->n_rows : NULL,
    };
    return expertd_acquire(call->session->model, &request) == 0 || call_fail(call);
}

int product_begin(Product *product) {
    const Tensor *weights = product->node->src[0], *input = product->node->src[1];
    const Kernel *kernel = &product->kernel;
    Call *call = product->call;
    bool one_for_all_slots = input->ne[1] == 1;

    if (!product_request(product))
        return -1;
    product->piece_outputs =
        (uint32_t)MAX(align_down(PIECE_BYTES / weights->nb[1], OUTPUT_BLOCK), OUTPUT_BLOCK);
    product->pieces_per_slice =
        ((uint32_t)weights->ne[1] + product->piece_outputs - 1) / product->piece_outputs;
    product->input_size = call->runner.ggml->row_size(kernel->input_type, input->ne[0]);
    if (!kernel->convert) {
        product->inputs = input->data;
        product->slot_stride = one_for_all_slots ? 0 : input->nb[1];
        product->token_stride = input->nb[2];
        return 0;
    }

    product->slot_stride = one_for_all_slots ? 0 : product->input_size;
    product->token_stride = product->input_size * (size_t)input->ne[1];
    product->inputs =
        scratch_reserve(&call->session->converted, product->token_stride * (size_t)input->ne[2]);
    if (!product->inputs) {
        error_describe("out of memory");
        call_fail(call);
        return -1;
    }
    if (call->converted_from == input && call->converted_type == kernel->input_type)
        return 0;
    call->converted_from = input;
    call->converted_type = kernel->input_type;
    return (int)(input->ne[1] * input->ne[2]);
}

void product_convert(const Product *product, uint32_t input_row) {
    const Tensor *input = product->node->src[1];
    size_t token = input_row / (size_t)input->ne[1], slot = input_row % (size_t)input->ne[1];
    const char *from = (const char *)input->data + token * input->nb[2] + slot * input->nb[1];

    product->kernel.convert((const float *)from, (char *)product->inputs + input_row * product->input_size,
                            input->ne[0]);
}

bool product_next_wave(Product *product, size_t most_bytes, uint32_t most_rows) {
    Call *call = product->call;
    const Session *session = call->session;
    size_t bytes = 0, rows = 0;

    /* A stale slice comes again by itself. */
    while (call->n_held)
        expertd_release(session->model, &call->held[--call->n_held]);
    while (call->n_held < WAVE_SLICES && bytes < most_bytes && rows < most_rows) {
        expertd_slice *slice = &call->held[call->n_held];
        int r = expertd_wait(session->model, slice);

        if (r == 0 || r == -EAGAIN)
            break;
        if (r < 0)
            return call_fail(call);
        call->n_held++;
        bytes += slice->size;
        rows += session->routing.n_rows[slice->index];
    }
    return call->n_held;
}

static void prefetch(const expertd_slice *slice, size_t offset, size_t size) {
    for (size_t end = MIN(offset + size, slice->size); offset < end; offset += CACHE_LINE)
        __builtin_prefetch((const char *)slice->data + offset);
}

void product_dot_piece(const Product *product, const expertd_slice *slice, uint32_t piece) {
    const Routing *routing = &product->call->session->routing;
    const Tensor *weights = product->node->src[0];
    const uint32_t *rows = routing->rows + routing->first_row[slice->index];
    size_t first = (size_t)piece * product->piece_outputs, stride = weights->nb[1];
    size_t end = MIN(first + product->piece_outputs, (size_t)weights->ne[1]);
    uint32_t n_rows = routing->n_rows[slice->index];
    int length = (int)weights->ne[0];

    for (; first < end; first += OUTPUT_BLOCK)
        for (uint32_t r = 0; r < n_rows; r++) {
            const char *input = product_input(product, rows[r]);
            float *output = product_output(product, rows[r]);

            for (size_t i = first; i < MIN(first + OUTPUT_BLOCK, end); i++) {
                if (r == 0)
                    prefetch(slice, i * stride + PREFETCH_DISTANCE, stride);
                product->kernel.dot(length, output + i, 0, (const char *)slice->data + i * stride, 0, input,
                                    0, 1);
            }
        }
}
