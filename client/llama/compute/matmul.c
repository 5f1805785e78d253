#include "client/llama/compute/matmul.h"

#include <errno.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/bounds.h"

#define PIECE_BYTES (64 * KIB)
/* Pieces are cut at a cache line of results, so that threads do not write to the same one. */
#define OUTPUT_BLOCK 16
/* Weights are read once, from memory, and the processor's own prefetching stops at every 4 KiB. */
#define PREFETCH_DISTANCE (2 * KIB)

bool graph_run_fail(GraphRun *run) {
    if (!run->failed)
        text_copy_plain(run->cause, sizeof(run->cause), error_text());
    run->failed = true;
    return false;
}

bool matmul_request(PagedMatmul *matmul) {
    GraphRun *run = matmul->run;
    Routing *routing = &run->session->routing;
    uint32_t parts[MAX_PARTS], n_parts = matmul->n_opens;

    if (run->failed || !n_parts)
        return !run->failed;
    if (routing_read(routing, matmul->node->src[2], (uint32_t)matmul->node->src[0]->ne[2]) < 0)
        return graph_run_fail(run);
    for (uint32_t i = 0; i < n_parts; i++)
        parts[i] = matmul[i].part;
    matmul->n_opens = 0;
    run->converted_from = NULL;
    if (!routing->n_experts)
        return true;

    expertd_request request = {
        .group = matmul->group,
        .n_experts = routing->n_experts,
        .experts = routing->experts,
        .n_parts = n_parts,
        .parts = parts,
        .n_tokens = routing->n_tokens,
        .uses = routing->n_tokens > 1 ? routing->n_rows : NULL,
    };
    return expertd_acquire(run->session->model, &request) == 0 || graph_run_fail(run);
}

static void clear_skipped_rows(const PagedMatmul *matmul) {
    const Routing *routing = &matmul->run->session->routing;
    uint32_t end = routing->n_tokens * routing->n_used;

    for (uint32_t i = end - routing->n_skipped; i < end; i++)
        memset(matmul_output(matmul, routing->rows[i]), 0, (size_t)matmul->node->ne[0] * sizeof(float));
}

int matmul_begin(PagedMatmul *matmul) {
    const Tensor *weights = matmul->node->src[0], *input = matmul->node->src[1];
    const Kernel *kernel = &matmul->kernel;
    GraphRun *run = matmul->run;
    bool one_for_all_slots = input->ne[1] == 1;

    if (!matmul_request(matmul))
        return -1;
    clear_skipped_rows(matmul);
    matmul->piece_outputs =
        (uint32_t)MAX(align_down(PIECE_BYTES / weights->nb[1], OUTPUT_BLOCK), OUTPUT_BLOCK);
    matmul->pieces_per_slice = ((uint32_t)weights->ne[1] + matmul->piece_outputs - 1) / matmul->piece_outputs;
    matmul->input_size = run->runner.ggml->row_size(kernel->input_type, input->ne[0]);
    if (!kernel->convert) {
        matmul->inputs = input->data;
        matmul->slot_stride = one_for_all_slots ? 0 : input->nb[1];
        matmul->token_stride = input->nb[2];
        return 0;
    }

    matmul->slot_stride = one_for_all_slots ? 0 : matmul->input_size;
    matmul->token_stride = matmul->input_size * (size_t)input->ne[1];
    matmul->inputs = scratch_reserve(&run->session->converted, matmul->token_stride * (size_t)input->ne[2]);
    if (!matmul->inputs) {
        error_describe("out of memory");
        graph_run_fail(run);
        return -1;
    }
    if (run->converted_from == input && run->converted_type == kernel->input_type)
        return 0;
    run->converted_from = input;
    run->converted_type = kernel->input_type;
    return (int)(input->ne[1] * input->ne[2]);
}

void matmul_convert(const PagedMatmul *matmul, uint32_t input_row) {
    const Tensor *input = matmul->node->src[1];
    size_t token = input_row / (size_t)input->ne[1], slot = input_row % (size_t)input->ne[1];
    const char *from = (const char *)input->data + token * input->nb[2] + slot * input->nb[1];

    matmul->kernel.convert((const float *)from, (char *)matmul->inputs + input_row * matmul->input_size,
                           input->ne[0]);
}

bool matmul_next_wave(PagedMatmul *matmul, size_t most_bytes, uint32_t most_rows) {
    GraphRun *run = matmul->run;
    const Session *session = run->session;
    size_t bytes = 0, rows = 0;

    /* A stale slice comes again by itself. */
    while (run->n_held)
        expertd_release(session->model, &run->held[--run->n_held]);
    while (session->routing.n_experts && run->n_held < WAVE_SLICES && bytes < most_bytes &&
           rows < most_rows) {
        expertd_slice *slice = &run->held[run->n_held];
        int r = expertd_wait(session->model, slice);

        if (r == 0 || r == -EAGAIN)
            break;
        if (r < 0)
            return graph_run_fail(run);
        run->n_held++;
        bytes += slice->size;
        rows += session->routing.n_rows[slice->index];
    }
    return run->n_held;
}

static void prefetch(const expertd_slice *slice, size_t offset, size_t size) {
    for (size_t end = MIN(offset + size, slice->size); offset < end; offset += CACHE_LINE)
        __builtin_prefetch((const char *)slice->data + offset);
}

void matmul_dot_piece(const PagedMatmul *matmul, const expertd_slice *slice, uint32_t piece) {
    const Routing *routing = &matmul->run->session->routing;
    const Tensor *weights = matmul->node->src[0];
    const uint32_t *rows = routing->rows + routing->first_row[slice->index];
    size_t first = (size_t)piece * matmul->piece_outputs, stride = weights->nb[1];
    size_t end = MIN(first + matmul->piece_outputs, (size_t)weights->ne[1]);
    uint32_t n_rows = routing->n_rows[slice->index];
    int length = (int)weights->ne[0];

    for (; first < end; first += OUTPUT_BLOCK)
        for (uint32_t r = 0; r < n_rows; r++) {
            const char *input = matmul_input(matmul, rows[r]);
            float *output = matmul_output(matmul, rows[r]);

            for (size_t i = first; i < MIN(first + OUTPUT_BLOCK, end); i++) {
                if (r == 0)
                    prefetch(slice, i * stride + PREFETCH_DISTANCE, stride);
                matmul->kernel.dot(length, output + i, 0, (const char *)slice->data + i * stride, 0, input, 0,
                                   1);
            }
        }
}
