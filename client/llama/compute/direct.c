#include "client/llama/compute/direct.h"

#include "base/error.h"

/* A failed matmul gives zeros, because the rest of the graph still runs and some ops assert on NaN. */
static uint32_t give_up(PagedMatmul *matmul) {
    const Tensor *node = matmul->node;

    for (int64_t token = 0; token < node->ne[2]; token++)
        for (int64_t slot = 0; slot < node->ne[1]; slot++)
            memset((char *)node->data + (size_t)token * node->nb[2] + (size_t)slot * node->nb[1], 0,
                   (size_t)node->ne[0] * sizeof(float));
    return 0;
}

/* For the types that can refuse a row, the trial has shown that ggml takes dot products of any number. */
static uint32_t convert_for_ggml(PagedMatmul *matmul) {
    matmul->uses_plan = false;
    matmul->run->converter = NULL;

    int n_conversions = matmul_begin(matmul);
    return n_conversions < 0 ? give_up(matmul) : (uint32_t)n_conversions;
}

static uint32_t plan_round(void *job) {
    PagedMatmul *matmul = job;
    GraphRun *run = matmul->run;
    Session *session = run->session;
    bool is_prompt = matmul->node->ne[2] > MOST_DOT_ROWS;

    if (matmul->state == MATMUL_ATTACHED) {
        int n_conversions = matmul_begin(matmul);

        if (n_conversions >= 0 && session->routing.most_rows > kernel_most_piece_rows(&matmul->kernel)) {
            error_describe("a top-k routing chose one expert twice for a token");
            graph_run_fail(run);
        }
        if (run->failed)
            return give_up(matmul);
        expertd_count_op(session->client, is_prompt ? EXPERTD_PREFILL_OPS : EXPERTD_DECODE_OPS);
        matmul->state = MATMUL_CONVERTING;
        if (matmul->looks_ahead)
            matmul->n_score_pieces = lookahead_begin(&session->lookahead, &session->layers, run->runner.ggml,
                                                     matmul->group, matmul->node->src[1]);
        if (n_conversions || matmul->n_score_pieces)
            return (uint32_t)n_conversions + matmul->n_score_pieces;
    }
    if (matmul->state == MATMUL_CONVERTING && matmul->n_score_pieces)
        lookahead_send(&session->lookahead, session->model);
    matmul->n_score_pieces = 0;
    if (atomic_exchange(&run->refused_row, false))
        return convert_for_ggml(matmul);
    if (matmul->state != MATMUL_HASHING &&
        !matmul_next_wave(matmul, is_prompt ? PROMPT_HELD_BYTES : SIZE_MAX, UINT32_MAX))
        return run->failed ? give_up(matmul) : 0;
    matmul->state =
        run->held.n_unhashed && matmul->state != MATMUL_HASHING ? MATMUL_HASHING : MATMUL_MULTIPLYING;
    return matmul->state == MATMUL_HASHING ? run->held.n_unhashed
                                           : run->held.n_slices * matmul->pieces_per_slice;
}

static void do_piece(void *job, uint32_t piece) {
    const PagedMatmul *matmul = job;
    const GraphRun *run = matmul->run;

    if (matmul->state == MATMUL_CONVERTING && piece < matmul->n_score_pieces)
        lookahead_score(&run->session->lookahead, piece);
    else if (matmul->state == MATMUL_CONVERTING)
        matmul_convert(matmul, piece - matmul->n_score_pieces);
    else if (matmul->state == MATMUL_HASHING)
        ledger_hash(&run->session->ledger, run->held.unhashed[piece]);
    else
        matmul_multiply(matmul, &run->held.slices[piece / matmul->pieces_per_slice],
                        piece % matmul->pieces_per_slice);
}

static void on_every_thread(Tensor *node, int thread, int n_threads, void *job) {
    static const RoundsWork work = {plan_round, do_piece};
    PagedMatmul *matmul = job;

    if (matmul->run->n_threads != n_threads)
        matmul->run->n_threads = n_threads;
    rounds_join(&matmul->rounds, &work, job, thread, n_threads);
}

void direct_attach(PagedMatmul *matmul) {
    matmul->state = MATMUL_ATTACHED;
    matmul->rounds.lanes = matmul->run->runner.lanes;
    matmul->uses_plan = matmul->kernel.plan.few;
    replace_node(&matmul->run->session->replacements, matmul->run->runner.ggml, matmul->node, on_every_thread,
                 matmul);
}
