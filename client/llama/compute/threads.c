#include "client/llama/compute/threads.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "client/llama/notice.h"
#include "proto/batch_sizes.h"

/* The kernel counts each processor's time in hundredths of a second. So that the errors add up to less than a
 * tenth of a core, a look covers this time for each root of the number of processors. */
#define SHORTEST_LOOK (100 * MILLISECOND)

/* Each output of these ops is computed by one thread, in a way that does not depend on which. A graph with
 * any other op keeps the user's threads. The runner sees to the one case of FLASH_ATTN_EXT that differs. */
static const char free_ops[] =
    " NONE VIEW RESHAPE PERMUTE TRANSPOSE DUP CPY CONT CONCAT REPEAT PAD ROLL SET ACC FILL ARANGE DIAG TRI"
    " GET_ROWS SET_ROWS ADD ADD_ID ADD1 SUB MUL DIV SCALE SQR SQRT LOG SIN COS CLAMP UNARY GLU SUM SUM_ROWS"
    " CUMSUM MEAN ARGMAX ARGSORT TOP_K NORM RMS_NORM L2_NORM GROUP_NORM SOFT_MAX ROPE MUL_MAT MUL_MAT_ID"
    " FLASH_ATTN_EXT SSM_CONV SSM_SCAN SOLVE_TRI GATED_DELTA_NET GATED_LINEAR_ATTN POOL_2D"
    " POOL_1D TOP_K_MASK LIGHTNING_INDEXER DSV4_HC_PRE DSV4_HC_COMB DSV4_HC_POST ROPE_BACK ";

static enum { THREADS_AUTO, THREADS_FIXED, THREADS_RANDOM } mode;
static _Thread_local ProcessorUse use_at_loading;

static void read_mode(void) {
    const char *setting = getenv("EXPERTD_THREADS");

    if (!setting || !*setting || strcmp(setting, "auto") == 0)
        return;
    mode = strcmp(setting, "random") == 0 ? THREADS_RANDOM : THREADS_FIXED;
    if (mode == THREADS_FIXED && strcmp(setting, "fixed") != 0)
        notice("EXPERTD_THREADS must be auto or fixed, not '%s'; using all threads", setting);
}

void threads_note_loading(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_mode);
    use_at_loading = processors_read_use("", processors_at_start());
}

/* Returns whether it was time for a look. */
static bool look_at_processors(Threads *threads) {
    double n_processors = CPU_COUNT(processors_at_start());

    if (!threads->use.at) {
        threads->use = use_at_loading.at ? use_at_loading : processors_read_use("", processors_at_start());
        threads->cores = fmin(n_processors, processors_quota(""));
    }
    if ((double)(now_ns() - threads->use.at) < SHORTEST_LOOK * sqrt(n_processors))
        return false;

    ProcessorUse use = processors_read_use("", processors_at_start());
    threads->busy_cores = processors_held(&threads->use, &use);
    threads->cores = fmin(n_processors - threads->busy_cores, processors_quota(""));
    threads->use = use;
    return true;
}

static bool is_free_op(Threads *threads, const Ggml *ggml, int op) {
    char word[64];

    if (op < 0 || op >= MOST_OPS || threads->is_free_op[op])
        return op >= 0 && op < MOST_OPS;
    snprintf(word, sizeof(word), " %s ", ggml->op_name(op));
    return threads->is_free_op[op] = strstr(free_ops, word);
}

/* Some processors multiply rows in pairs, which rounds differently. The threads' shares decide the pairs. */
static bool pairs_rows(const Ggml *ggml, const Tensor *node) {
    return node->op == ggml->op_mul_mat && node->ne[1] > 1 && ggml->traits_of &&
           ggml->traits_of(node->src[0]->type)->nrows > 1;
}

static bool suits_any_count(Threads *threads, const Runner *runner) {
    for (int i = 0; i < runner->graph->n_nodes; i++) {
        const Tensor *node = runner->graph->nodes[i];

        if (!is_free_op(threads, runner->ggml, node->op) || pairs_rows(runner->ggml, node)) {
            if (mode == THREADS_RANDOM)
                NOTICE_ONCE("%s keeps the number of threads fixed", runner->ggml->op_name(node->op));
            return false;
        }
    }
    return true;
}

static ThreadCount *count_of(Threads *threads) {
    return &threads->counts[threads->n_tokens > MOST_SMALL_BATCH_TOKENS ? PHASE_PROMPT : PHASE_GENERATION];
}

static int choose(Threads *threads) {
    if (threads->most < 2 || mode == THREADS_FIXED)
        return 0;
    if (mode == THREADS_AUTO)
        return thread_count_choose(count_of(threads), threads->most, threads->cores, threads->n_tokens);
    return 1 + rand_r(&threads->seed) % threads->most;
}

void threads_begin_graph(Threads *threads, Runner *runner, uint64_t batch, uint32_t n_tokens) {
    const int *setting = ggml_thread_setting(runner->ggml, runner->backend);

    if (batch != threads->batch && threads->n_threads && threads->is_uniform)
        thread_count_note(count_of(threads), threads->n_threads, threads->n_tokens, threads->ns);
    threads->most = setting ? *setting : 0;
    if (batch != threads->batch) {
        look_at_processors(threads);
        threads->batch = batch;
        threads->n_tokens = n_tokens;
        threads->ns = 0;
        threads->n_threads = choose(threads);
        threads->is_uniform = true;
    }
    threads->suits_graph = threads->n_threads && suits_any_count(threads, runner);
    threads_review(threads, runner);
}

void threads_review(Threads *threads, Runner *runner) {
    if (threads->n_threads && (look_at_processors(threads) || mode == THREADS_RANDOM)) {
        int n_threads = choose(threads);

        threads->is_uniform &= n_threads == threads->n_threads;
        threads->n_threads = n_threads;
    }
    runner->n_threads = threads->suits_graph && threads->n_threads < threads->most ? threads->n_threads : 0;
}

void threads_end_graph(Threads *threads, uint64_t ns) {
    threads->ns += ns;
}
