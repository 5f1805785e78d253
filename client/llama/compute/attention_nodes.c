#include "client/llama/compute/attention_nodes.h"

typedef struct {
    Rounds rounds;
    enum { ATTENTION_IDLE, ATTENTION_ATTENDING, ATTENTION_MERGING } state;
    Tensor *node;
    AttentionWork work;
    float *scratch;
} AttentionNode;

/* One thread's view of the work. */
typedef struct {
    AttentionNode *shared;
    float *scratch;
} AttentionThread;

static uint32_t plan_round(void *job) {
    AttentionNode *shared = ((AttentionThread *)job)->shared;

    switch (shared->state) {
    case ATTENTION_IDLE:
        shared->state = ATTENTION_ATTENDING;
        return shared->work.n_pieces;
    case ATTENTION_ATTENDING:
        shared->state = ATTENTION_MERGING;
        return attention_count_merges(&shared->work);
    default:
        return 0;
    }
}

static void do_piece(void *job, uint32_t piece) {
    const AttentionThread *thread = job;

    if (thread->shared->state == ATTENTION_MERGING)
        attention_merge(&thread->shared->work, piece);
    else
        attention_do_piece(&thread->shared->work, piece, thread->scratch);
}

static void on_every_thread(Tensor *node, int index, int n_threads, void *userdata) {
    static const RoundsWork work = {plan_round, do_piece};
    AttentionNode *shared = userdata;
    AttentionThread thread = {shared, shared->scratch + (size_t)index * shared->work.scratch_floats};

    rounds_join(&shared->rounds, &work, &thread, index, n_threads);
}

/* Returns their number, and the memory that the largest needs. They run one after another. */
static size_t list_nodes(Session *session, const Runner *runner, AttentionNode *nodes, size_t *ret_size) {
    size_t n = 0;

    for (int i = 0; i < runner->graph->n_nodes; i++) {
        Tensor *node = runner->graph->nodes[i];
        Attention problem;

        if (!ggml_computes(runner->ggml, node, runner->ggml->op_attention))
            continue;

        AttentionChain chain = attention_kernels_get(&session->attention_kernels, runner, node, &problem);
        kernel_note_use(node->src[ATTENTION_KEYS]->type, chain.isa,
                        chain.walk ? USE_OWN_ATTENTION : USE_GGML_ATTENTION);
        if (!chain.walk)
            continue;

        uint32_t n_running = runner->n_threads ? (uint32_t)runner->n_threads : problem.user_threads;
        nodes[n] = (AttentionNode){
            {runner->lanes}, .node = node, .work = attention_divide(&problem, chain, n_running)};
        *ret_size = MAX(*ret_size, attention_memory_size(&nodes[n].work, problem.user_threads));
        n++;
    }
    return n;
}

void attention_nodes_attach(Session *session, const Runner *runner) {
    size_t most = 0, size = 0;

    for (int i = 0; i < runner->graph->n_nodes; i++)
        most += runner->graph->nodes[i]->op == runner->ggml->op_attention;

    AttentionNode *nodes = scratch_reserve(&session->attention_nodes, most * sizeof(AttentionNode));
    size_t n = nodes ? list_nodes(session, runner, nodes, &size) : 0;
    void *memory = scratch_reserve(&session->attention_memory, size);
    if (!memory)
        return;
    for (AttentionNode *each = nodes; each < nodes + n; each++) {
        each->scratch = attention_place(&each->work, memory);
        replace_node(&session->replacements, runner->ggml, each->node, on_every_thread, each);
    }
}
