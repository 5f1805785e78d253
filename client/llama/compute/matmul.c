#include "client/llama/compute/matmul.h"

#include "base/error.h"
#include "base/text.h"
#include "proto/bounds.h"

/* The weights of so many outputs stay in the first cache while each row goes past. */
#define DOT_OUTPUTS 16

bool graph_run_fail(GraphRun *run) {
    if (!run->failed)
        text_copy_plain(run->cause, sizeof(run->cause), error_text());
    run->failed = true;
    return false;
}

static void look_to_next_layer(Session *session, const expertd_request *request) {
    const Layer *next = layers_after(&session->layers, request->group);

    lookahead_observe(&session->lookahead, &session->layers, session->client, request);
    if (next && layers_after(&session->layers, next->group))
        session_stream(session, request,
                       (expertd_request){next->group, .n_parts = next->n_parts, .parts = next->parts});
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
    run->converter = NULL;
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
    if (expertd_acquire(run->session->model, &request) < 0)
        return graph_run_fail(run);
    look_to_next_layer(run->session, &request);
    return true;
}

static bool converts_input(const PagedMatmul *matmul) {
    return matmul->uses_plan || matmul->kernel.convert;
}

static bool shares_input(const PagedMatmul *a, const PagedMatmul *b) {
    return a->node->src[1] == b->node->src[1] && a->uses_plan == b->uses_plan &&
           (a->uses_plan ? kernel_shares_inputs(&a->kernel.plan, &b->kernel.plan)
                         : a->kernel.input_type == b->kernel.input_type);
}

/* Finds each row's input and output, and clears the outputs of skipped rows. False if out of memory. */
static bool locate_rows(PagedMatmul *matmul) {
    Session *session = matmul->run->session;
    const Routing *routing = &session->routing;
    const Tensor *node = matmul->node, *input = node->src[1];
    uint32_t n_rows = routing->n_tokens * routing->n_used;
    size_t slot_stride = input->nb[1], token_stride = input->nb[2];
    const char *inputs = input->data;

    if (converts_input(matmul)) {
        slot_stride = matmul->input_size;
        token_stride = slot_stride * (size_t)input->ne[1];
        inputs = scratch_reserve(&session->converted, token_stride * (size_t)input->ne[2]);
    }
    matmul->inputs = scratch_reserve(&session->inputs, n_rows * sizeof(void *));
    matmul->outputs = scratch_reserve(&session->outputs, n_rows * sizeof(float *));
    if (!inputs || !matmul->inputs || !matmul->outputs)
        return false;
    for (uint32_t i = 0; i < n_rows; i++) {
        uint32_t token = routing->rows[i] / routing->n_used, slot = routing->rows[i] % routing->n_used;

        matmul->inputs[i] = inputs + token * token_stride + (input->ne[1] == 1 ? 0 : slot * slot_stride);
        matmul->outputs[i] = (float *)((char *)node->data + token * node->nb[2] + slot * node->nb[1]);
        if (i >= n_rows - routing->n_skipped)
            memset(matmul->outputs[i], 0, (size_t)node->ne[0] * sizeof(float));
    }
    return true;
}

int matmul_begin(PagedMatmul *matmul) {
    const Tensor *weights = matmul->node->src[0], *input = matmul->node->src[1];
    const Kernel *kernel = &matmul->kernel;
    GraphRun *run = matmul->run;
    size_t n_threads = (size_t)MAX(run->n_threads, 1), n_inputs = (size_t)(input->ne[1] * input->ne[2]);

    if (!matmul_request(matmul))
        return -1;
    /* A slice that arrives alone should have a piece for every thread, and so should a token's inputs. */
    matmul->piece_outputs =
        (uint32_t)kernel_piece_outputs(weights->nb[1], (size_t)weights->ne[1] / n_threads);
    matmul->pieces_per_slice = ((uint32_t)weights->ne[1] + matmul->piece_outputs - 1) / matmul->piece_outputs;
    matmul->inputs_per_piece =
        (uint32_t)MAX(MIN(PIECE_BYTES / sizeof(float) / (size_t)input->ne[0], n_inputs / n_threads), 1);
    matmul->input_size = matmul->uses_plan ? kernel_input_size(&kernel->plan)
                                           : run->runner.ggml->row_size(kernel->input_type, input->ne[0]);
    if (!locate_rows(matmul)) {
        error_describe("out of memory");
        graph_run_fail(run);
        return -1;
    }
    kernel_note_use(kernel->plan.type, kernel->plan.isa, matmul->uses_plan ? USE_OWN : USE_GGML);
    if (!converts_input(matmul) || (run->converter && shares_input(run->converter, matmul)))
        return 0;
    run->converter = matmul;
    return (int)divide_up(n_inputs, matmul->inputs_per_piece);
}

void matmul_convert(const PagedMatmul *matmul, uint32_t piece) {
    const Tensor *input = matmul->node->src[1];
    size_t first = (size_t)piece * matmul->inputs_per_piece, n_slots = (size_t)input->ne[1];

    for (size_t row = first; row < MIN(first + matmul->inputs_per_piece, n_slots * (size_t)input->ne[2]);
         row++) {
        const float *from = (const float *)((char *)input->data + row / n_slots * input->nb[2] +
                                            row % n_slots * input->nb[1]);
        void *to = (char *)matmul->run->session->converted.bytes + row * matmul->input_size;

        if (!matmul->uses_plan)
            matmul->kernel.convert(from, to, input->ne[0]);
        else if (!kernel_quantise(&matmul->kernel.plan, from, to))
            matmul->run->refused_row = true;
    }
}

bool matmul_next_wave(PagedMatmul *matmul, size_t most_bytes, uint32_t most_rows) {
    GraphRun *run = matmul->run;
    Session *session = run->session;

    /* A stale slice comes again by itself. */
    while (run->held.n_slices)
        ledger_release(&session->ledger, &run->held.slices[--run->held.n_slices], false);
    if (!session->routing.n_experts)
        return false;

    int r = held_take(&run->held, &session->ledger, most_bytes, session->routing.n_rows, most_rows);
    return r < 0 ? graph_run_fail(run) : r > 0;
}

static void prefetch(const expertd_slice *slice, size_t offset, size_t size) {
    for (size_t end = MIN(offset + size, slice->size); offset < end; offset += CACHE_LINE)
        __builtin_prefetch((const char *)slice->data + offset);
}

static void multiply_by_dots(const PagedMatmul *matmul, const expertd_slice *slice, const KernelJob *job) {
    const Tensor *weights = matmul->node->src[0];
    size_t stride = weights->nb[1];

    for (size_t first = job->first_output; first < job->end_output; first += DOT_OUTPUTS)
        for (uint32_t row = 0; row < job->n_rows; row++)
            for (size_t i = first; i < MIN(first + DOT_OUTPUTS, job->end_output); i++) {
                if (row == 0)
                    prefetch(slice, i * stride + PREFETCH_DISTANCE, stride);
                matmul->kernel.dot((int)weights->ne[0], job->outputs[row] + i, 0, job->weights + i * stride,
                                   0, job->inputs[row], 0, 1);
            }
}

void matmul_multiply(const PagedMatmul *matmul, const expertd_slice *slice, uint32_t piece) {
    const Routing *routing = &matmul->run->session->routing;
    size_t first = (size_t)piece * matmul->piece_outputs, first_row = routing->first_row[slice->index];
    KernelJob job = {
        .weights = slice->data,
        .first_output = first,
        .end_output = MIN(first + matmul->piece_outputs, (size_t)matmul->node->ne[0]),
        .n_rows = routing->n_rows[slice->index],
        .inputs = matmul->inputs + first_row,
        .outputs = matmul->outputs + first_row,
    };

    if (matmul->uses_plan)
        kernel_multiply(&matmul->kernel.plan, &job);
    else
        multiply_by_dots(matmul, slice, &job);
}
