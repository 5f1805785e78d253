#include "client/llama/compute/attention.h"

#include <stdlib.h>

#include "client/kernels/attention/trial.h"
#include "client/llama/compute/kernel.h"

/* The floats at the start of the node's parameters. */
typedef struct {
    float scale, most_bias, soft_cap;
} AttentionParams;

typedef struct {
    uint32_t batch_kind, key_size, value_size, key_type, value_type, group, has_sinks, has_cells,
        user_threads;
    int32_t params[N_OP_PARAMS];
} AttentionShape;

struct KnownAttention {
    AttentionShape shape;
    AttentionChain chain;
};

/* One head or sequence may stand for all. */
static View view_of(const Tensor *tensor) {
    return (View){tensor->data, tensor->nb[1], tensor->nb[2], tensor->ne[3] > 1 ? tensor->nb[3] : 0};
}

static bool has_sequences(const Tensor *tensor, int64_t n_sequences) {
    return tensor->ne[3] == 1 || tensor->ne[3] == n_sequences;
}

static bool has_usual_form(const Tensor *node) {
    const Tensor *queries = node->src[ATTENTION_QUERIES], *keys = node->src[ATTENTION_KEYS];
    const Tensor *values = node->src[ATTENTION_VALUES], *mask = node->src[ATTENTION_MASK];
    const Tensor *cells = node->src[ATTENTION_CELLS];
    int64_t n_sequences = queries->ne[3];

    return node->type == TYPE_F32 && node->ne[2] && node->ne[3] && queries->type == TYPE_F32 && keys->ne[1] &&
           keys->ne[2] == values->ne[2] && queries->ne[2] % keys->ne[2] == 0 &&
           has_sequences(keys, n_sequences) && has_sequences(values, n_sequences) && mask &&
           mask->type == CACHE_F16 && mask->ne[2] == 1 && has_sequences(mask, n_sequences) &&
           node->nb[1] == (size_t)node->ne[0] * sizeof(float) &&
           (!cells || (cells->type == TYPE_I32 && cells->ne[1] == n_sequences)) &&
           !node->src[ATTENTION_CELLS + 1];
}

static bool describe(const Runner *runner, const Tensor *node, Attention *ret) {
    const Tensor *queries = node->src[ATTENTION_QUERIES], *keys = node->src[ATTENTION_KEYS];
    const Tensor *values = node->src[ATTENTION_VALUES], *cells = node->src[ATTENTION_CELLS];
    const int *n_threads = ggml_thread_setting(runner->ggml, runner->backend);
    AttentionParams params;

    memcpy(&params, node->op_params, sizeof(params));
    if (!n_threads || params.most_bias != 0 || !has_usual_form(node))
        return false;
    *ret = (Attention){
        .key_size = (uint32_t)keys->ne[0],
        .value_size = (uint32_t)values->ne[0],
        .key_type = keys->type,
        .value_type = values->type,
        .group = (uint32_t)(queries->ne[2] / keys->ne[2]),
        .n_heads = (uint32_t)queries->ne[2],
        .n_tokens = (uint32_t)queries->ne[1],
        .n_sequences = (uint32_t)queries->ne[3],
        .n_positions = (uint32_t)(cells ? cells->ne[0] : keys->ne[1]),
        .n_cells = (uint32_t)keys->ne[1],
        .user_threads = (uint32_t)*n_threads,
        .scale = params.scale,
        .soft_cap = params.soft_cap,
        .queries = view_of(queries),
        .keys = view_of(keys),
        .values = view_of(values),
        .mask = view_of(node->src[ATTENTION_MASK]),
        .cells = cells ? (View){cells->data, .sequence = cells->nb[1]} : (View){0},
        .sinks = node->src[ATTENTION_SINKS] ? node->src[ATTENTION_SINKS]->data : NULL,
        .outputs = node->data,
        .quantise_query = runner->ggml->traits_of ? runner->ggml->traits_of(CACHE_Q8_0)->from_float : NULL,
    };
    return true;
}

static Tensor tensor_of(const Ggml *ggml, int type, View view, const int64_t sizes[4]) {
    Tensor tensor = ggml_tensor_over(ggml, type, sizes[0], sizes[1], sizes[2], view.data);

    tensor.ne[3] = sizes[3];
    tensor.nb[1] = view.row;
    tensor.nb[2] = view.head;
    tensor.nb[3] = view.sequence;
    return tensor;
}

static bool attend_with_ggml(void *userdata, const Attention *problem) {
    const NodeOnTrial *live = userdata;
    const Ggml *ggml = live->runner->ggml;
    int64_t n_groups = problem->n_heads / problem->group, n_sequences = problem->n_sequences;
    Tensor sources[] = {
        tensor_of(ggml, TYPE_F32, problem->queries,
                  (int64_t[]){problem->key_size, problem->n_tokens, problem->n_heads, n_sequences}),
        tensor_of(ggml, problem->key_type, problem->keys,
                  (int64_t[]){problem->key_size, problem->n_cells, n_groups, n_sequences}),
        tensor_of(ggml, problem->value_type, problem->values,
                  (int64_t[]){problem->value_size, problem->n_cells, n_groups, n_sequences}),
        tensor_of(ggml, CACHE_F16, problem->mask, (int64_t[]){problem->n_positions, problem->n_tokens, 1, 1}),
        ggml_tensor_over(ggml, TYPE_F32, problem->n_heads, 1, 1, problem->sinks),
        tensor_of(ggml, TYPE_I32, problem->cells, (int64_t[]){problem->n_positions, n_sequences, 1, 1}),
    };
    Tensor node = ggml_tensor_over(ggml, TYPE_F32, problem->value_size, problem->n_heads, problem->n_tokens,
                                   problem->outputs);

    node.ne[3] = n_sequences;
    node.op = ggml->op_attention;
    memcpy(node.op_params, live->node->op_params, sizeof(node.op_params));
    for (size_t i = 0; i < N_ELEMENTS(sources); i++)
        node.src[i] = sources[i].data ? &sources[i] : NULL;
    return runner_run(live->runner, &(Tensor *){&node}, 1) == STATUS_SUCCESS;
}

static AttentionChain discover(const Runner *runner, const Tensor *node, const Attention *problem) {
    AttentionChain chains[MOST_ATTENTION_CHAINS];
    size_t n_chains = attention_list_chains(problem, kernel_allowed_isa(), chains);

    return attention_trial(problem, chains, n_chains,
                           &(AttentionReference){attend_with_ggml, &(NodeOnTrial){runner, node}});
}

/* Describes the node and returns its chain, which has WALK_NONE if ggml must compute it. */
static AttentionChain chain_for(AttentionNodes *attention, const Runner *runner, const Tensor *node,
                                Attention *ret) {
    if (!describe(runner, node, ret))
        return (AttentionChain){0};

    BatchKind kind = attention_batch_kind(ret);
    AttentionShape shape = {kind,
                            ret->key_size,
                            ret->value_size,
                            (uint32_t)ret->key_type,
                            (uint32_t)ret->value_type,
                            ret->group,
                            !!ret->sinks,
                            !!ret->cells.data,
                            kind == BATCH_ONE_LONG ? ret->user_threads : 0};
    memcpy(shape.params, node->op_params, sizeof(shape.params));
    for (size_t i = 0; i < attention->n_known; i++)
        if (memcmp(&attention->known[i].shape, &shape, sizeof(shape)) == 0)
            return attention->known[i].chain;

    if (!RESERVE(attention->known, attention->capacity, attention->n_known + 1))
        return (AttentionChain){0};
    attention->known[attention->n_known] = (struct KnownAttention){shape, discover(runner, node, ret)};
    return attention->known[attention->n_known++].chain;
}

void attention_nodes_deinit(AttentionNodes *attention) {
    free(attention->known);
    scratch_deinit(&attention->nodes);
    scratch_deinit(&attention->memory);
}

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
        return shared->work.n_chunks;
    case ATTENTION_ATTENDING:
        shared->state = ATTENTION_MERGING;
        return attention_count_merges(&shared->work);
    default:
        return 0;
    }
}

static void do_chunk(void *job, uint32_t chunk) {
    const AttentionThread *thread = job;

    if (thread->shared->state == ATTENTION_MERGING)
        attention_merge(&thread->shared->work, chunk);
    else
        attention_do_chunk(&thread->shared->work, chunk, thread->scratch);
}

static void on_every_thread(Tensor *node, int index, int n_threads, void *userdata) {
    static const RoundsWork work = {plan_round, do_chunk};
    AttentionNode *shared = userdata;
    AttentionThread thread = {shared, shared->scratch + (size_t)index * shared->work.scratch_floats};

    rounds_join(&shared->rounds, &work, &thread, index, n_threads);
}

/* Returns their number, and the memory that the largest needs. They run one after another. */
static size_t list_nodes(AttentionNodes *attention, const Runner *runner, AttentionNode *nodes,
                         size_t *ret_size) {
    size_t n = 0;

    for (int i = 0; i < runner->graph->n_nodes; i++) {
        Tensor *node = runner->graph->nodes[i];
        Attention problem;

        if (!ggml_computes(runner->ggml, node, runner->ggml->op_attention))
            continue;

        AttentionChain chain = chain_for(attention, runner, node, &problem);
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

void attention_nodes_attach(AttentionNodes *attention, Replacements *replacements, const Runner *runner) {
    size_t most = 0, size = 0;

    for (int i = 0; i < runner->graph->n_nodes; i++)
        most += runner->graph->nodes[i]->op == runner->ggml->op_attention;

    AttentionNode *nodes = scratch_reserve(&attention->nodes, most * sizeof(AttentionNode));
    size_t n = nodes ? list_nodes(attention, runner, nodes, &size) : 0;
    void *memory = scratch_reserve(&attention->memory, size);
    if (!memory)
        return;
    for (AttentionNode *each = nodes; each < nodes + n; each++) {
        each->scratch = attention_place(&each->work, memory);
        replace_node(replacements, runner->ggml, each->node, on_every_thread, each);
    }
}
