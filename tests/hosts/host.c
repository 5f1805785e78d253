/* A program that embeds llama.cpp as applications do, and writes logits to standard output.
 *
 *     host reload MODEL...   load, run and free each in turn; fails if descriptors or mappings are left
 *     host together MODEL... have them all loaded, and run them in turn
 *     host batches MODEL N BATCH  write the logits of each of N tokens, computed BATCH at a time
 *     host long MODEL THREADS...  with each number of threads, run batches of many sizes past 512 positions
 *     host sequences MODEL THREADS...  the same with three sequences, in caches of their own and in one
 *     host threads MODEL     two contexts of one model, on two threads
 *     host fork MODEL        go on with one context on both sides of a fork
 *     host copy MODEL        load without mmap
 *     host inspect MODEL COMMAND  run a command, once, from a callback that looks at the first layer's output
 *     host skip MODEL        give some tokens the expert -1, as newer builds do for those on a GPU
 *     host close MODEL       close all descriptors between two runs, and reuse their numbers
 *     host close-child MODEL do that in a forked child
 *     host close-gone MODEL  delete the model first
 *     host idle-child MODEL  exit, and leave a child that waits for standard input to close
 *
 * With $HOST_DEFAULTS it leaves repacking on, and with $HOST_Q8_0 the longer scenarios have a cache of that
 * type. */
#include <fcntl.h>
#include <ggml-backend.h>
#include <glob.h>
#include <llama.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROMPT 24
#define STEPS 40
#define VOCABULARY 100
#define MOST_MODELS 8
#define MOST_DESCRIPTORS 512

typedef struct {
    struct llama_context *context;
    int seed;
    float logits[STEPS][VOCABULARY];
} Stream;

static _Noreturn void die(const char *why) {
    fprintf(stderr, "host: %s\n", why);
    _exit(EXIT_FAILURE);
}

static struct llama_model *load(const char *path, bool mapped) {
    struct llama_model_params params = llama_model_default_params();

    params.use_extra_bufts = getenv("HOST_DEFAULTS");
    params.load_mode = mapped ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;

    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model)
        die("cannot load the model");
    return model;
}

static ggml_backend_sched_eval_callback callback;
static char *command;

/* Asking for a tensor makes llama.cpp cut the graph there. */
static bool run_after_first_layer(struct ggml_tensor *tensor, bool ask, void *unused) {
    if (ask)
        return strcmp(tensor->name, "l_out-0") == 0;
    if (command && system(command) != 0) /* NOLINT(cert-env33-c): the test gives it. */
        die("the command failed");
    command = NULL;
    return true;
}

/* This node is the last to read the choices before the experts are multiplied. */
static bool skip_experts(struct ggml_tensor *tensor, bool ask, void *unused) {
    struct ggml_tensor *ids = tensor->src[1];

    if (ask)
        return strncmp(tensor->name, "ffn_moe_weights-", strlen("ffn_moe_weights-")) == 0 &&
               tensor->op == GGML_OP_GET_ROWS;
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        int32_t *choices = (int32_t *)((char *)ids->data + token * ids->nb[1]);

        for (int64_t slot = choices[0] % (ids->ne[0] + 1); slot < ids->ne[0]; slot++)
            choices[slot] = -1;
    }
    return true;
}

/* OpenMP's threads do not survive a fork. */
static Stream *stream_new(struct llama_model *model, int seed, int n_threads) {
    struct llama_context_params params = llama_context_default_params();
    Stream *stream = calloc(1, sizeof(*stream));

    params.n_ctx = 256;
    params.cb_eval = callback;
    params.n_threads = params.n_threads_batch = n_threads;
    if (!stream || !(stream->context = llama_init_from_model(model, params)))
        die("cannot make a context");
    stream->seed = seed;
    return stream;
}

static void *stream_run(void *argument) {
    Stream *stream = argument;
    llama_token tokens[PROMPT];

    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < PROMPT; i++)
            tokens[i] = 6 + (stream->seed * 31 + step * 7 + i * i) % 90;
        if (llama_decode(stream->context, llama_batch_get_one(tokens, step ? 1 : PROMPT)) != 0)
            die("llama_decode failed");
        memcpy(stream->logits[step], llama_get_logits_ith(stream->context, -1), sizeof(stream->logits[step]));
    }
    return stream;
}

static void stream_finish(Stream *stream) {
    fwrite(stream->logits, sizeof(stream->logits), 1, stdout);
    fflush(stdout);
    llama_free(stream->context);
    free(stream);
}

static size_t count_resources(void) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[1024];
    glob_t found;

    if (!maps || glob("/proc/self/fd/*", 0, NULL, &found) != 0)
        die("cannot read /proc");

    size_t n = found.gl_pathc;
    while (fgets(line, sizeof(line), maps))
        n += strstr(line, "expertd-arena") || strstr(line, "expertd-directory") || strstr(line, ".gguf");
    globfree(&found);
    fclose(maps);
    return n;
}

static void reload(char **paths, bool mapped) {
    size_t before = count_resources();

    for (; *paths; paths++) {
        struct llama_model *model = load(*paths, mapped);

        stream_finish(stream_run(stream_new(model, 0, 2)));
        llama_model_free(model);
        if (count_resources() != before)
            die("a freed model left descriptors or mappings behind");
    }
}

static void together(char **paths) {
    struct llama_model *models[MOST_MODELS];
    size_t n = 0;

    for (; paths[n] && n < MOST_MODELS; n++)
        models[n] = load(paths[n], true);
    for (size_t i = 0; i < n; i++) {
        stream_finish(stream_run(stream_new(models[i], 0, 2)));
        llama_model_free(models[i]);
    }
}

static void in_batches(struct llama_model *model, int n_tokens, int batch_size) {
    struct llama_context_params params = llama_context_default_params();
    struct llama_batch batch = llama_batch_init(n_tokens, 0, 1);

    params.n_ctx = 1024;
    params.n_ubatch = (uint32_t)batch_size;
    params.n_threads = params.n_threads_batch = 2;
    batch.n_tokens = n_tokens;
    for (int i = 0; i < n_tokens; i++) {
        batch.token[i] = 6 + (i * i + i / 7) % 90;
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }

    struct llama_context *context = llama_init_from_model(model, params);
    if (!context || llama_decode(context, batch) != 0)
        die("llama_decode failed");
    for (int i = 0; i < n_tokens; i++)
        fwrite(llama_get_logits_ith(context, i), sizeof(float), VOCABULARY, stdout);
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
}

static struct llama_context_params long_context(const char *n_threads) {
    struct llama_context_params params = llama_context_default_params();

    params.n_ctx = 2048;
    params.n_threads = params.n_threads_batch = (int)strtol(n_threads, NULL, 10);
    if (getenv("HOST_Q8_0"))
        params.type_k = params.type_v = GGML_TYPE_Q8_0;
    return params;
}

static void past_512_positions(struct llama_model *model, char **thread_counts) {
    static const int sizes[] = {250, 1, 1, 5, 1, 1, 1, 1, 512, 1, 1, 1, 1, 2, 7, 1, 1, 24, 1, 1, 1, 1};
    llama_token tokens[512];

    for (; *thread_counts; thread_counts++) {
        struct llama_context *context = llama_init_from_model(model, long_context(*thread_counts));

        for (int step = 0; step < (int)(sizeof(sizes) / sizeof(*sizes)); step++) {
            for (int i = 0; i < sizes[step]; i++)
                tokens[i] = 6 + (step * 7 + i * i) % 90;
            if (!context || llama_decode(context, llama_batch_get_one(tokens, sizes[step])) != 0)
                die("llama_decode failed");
            fwrite(llama_get_logits_ith(context, -1), sizeof(float), VOCABULARY, stdout);
        }
        llama_free(context);
    }
    llama_model_free(model);
}

static void on_two_threads(struct llama_model *model) {
    Stream *streams[] = {stream_new(model, 0, 1), stream_new(model, 1, 1)};
    pthread_t other;

    if (pthread_create(&other, NULL, stream_run, streams[1]) != 0)
        die("cannot start a thread");
    stream_run(streams[0]);
    pthread_join(other, NULL);
    stream_finish(streams[0]);
    stream_finish(streams[1]);
    llama_model_free(model);
}

static void across_a_fork(struct llama_model *model) {
    Stream *stream = stream_run(stream_new(model, 0, 1));
    pid_t child = fork();
    int status = 0;

    stream->seed = child ? 1 : 2;
    stream_run(stream);
    if (child && (waitpid(child, &status, 0) < 0 || status))
        die("the child failed");
    stream_finish(stream);
    llama_model_free(model);
}

static void wait_and_exit(pid_t child) {
    int status = 0;

    if (waitpid(child, &status, 0) < 0 || status)
        die("the child failed");
    _exit(EXIT_SUCCESS);
}

/* Every number becomes one end of a socket pair, so anything that is sent or shut down shows at the other. */
static void close_between_runs(const char *path, bool in_child, bool delete) {
    struct llama_model *model = load(path, true);
    Stream *stream = stream_run(stream_new(model, 0, 1));
    pid_t child = in_child ? fork() : 0;
    int pair[2];

    if (child)
        wait_and_exit(child);
    if (delete)
        unlink(path);
    if (close_range(3, ~0U, 0) < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) < 0)
        die("cannot replace the descriptors");
    for (int fd = pair[1] + 1; fd < MOST_DESCRIPTORS; fd++)
        dup2(pair[1], fd);

    stream->seed = 1;
    stream_finish(stream_run(stream));
    llama_model_free(model);
    for (int fd = pair[0]; fd < MOST_DESCRIPTORS; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            die("one of the host's descriptors was closed");
    if (read(pair[0], &(char){0}, 1) >= 0)
        die("one of the host's sockets was written to or shut down");
}

/* Each step has so many tokens of each sequence. */
static void run_sequences(struct llama_context *context) {
    static const int steps[][3] = {{70, 70, 70}, {1, 1, 1}, {450, 0, 3}, {1, 0, 0}, {1, 1, 1},
                                   {1, 90, 1},   {0, 1, 0}, {5, 5, 5},   {1, 1, 0}};
    struct llama_batch batch = llama_batch_init(512, 0, 1);
    int lengths[3] = {0};

    for (size_t step = 0; step < sizeof(steps) / sizeof(*steps); step++) {
        batch.n_tokens = 0;
        for (int sequence = 0; sequence < 3; sequence++)
            for (int left = steps[step][sequence]; left-- > 0;) {
                int i = batch.n_tokens++;

                batch.pos[i] = lengths[sequence]++;
                batch.token[i] = 6 + (sequence + batch.pos[i] * batch.pos[i]) % 90;
                batch.n_seq_id[i] = 1;
                batch.seq_id[i][0] = sequence;
                batch.logits[i] = (int8_t)!left;
            }
        if (!context || llama_decode(context, batch) != 0)
            die("llama_decode failed");
        for (int i = 0; i < batch.n_tokens; i++)
            if (batch.logits[i])
                fwrite(llama_get_logits_ith(context, i), sizeof(float), VOCABULARY, stdout);
    }
    llama_batch_free(batch);
    llama_free(context);
}

static void with_three_sequences(struct llama_model *model, char **thread_counts) {
    for (; *thread_counts; thread_counts++)
        for (int is_unified = 0; is_unified < 2; is_unified++) {
            struct llama_context_params params = long_context(*thread_counts);

            params.n_seq_max = 3;
            params.kv_unified = is_unified;
            run_sequences(llama_init_from_model(model, params));
        }
    llama_model_free(model);
}

static void leave_idle_child(struct llama_model *model) {
    stream_run(stream_new(model, 0, 1));
    if (fork() != 0)
        _exit(EXIT_SUCCESS);
    printf("%d\n", (int)getpid());
    fflush(stdout);
    getchar();
}

static void stay_silent(enum ggml_log_level level, const char *text, void *userdata) {}

int main(int argc, char **argv) {
    if (argc < 3)
        die("usage: host SCENARIO MODEL...");
    llama_log_set(stay_silent, NULL);
    ggml_backend_load_all_from_path(getenv("LLAMA_BIN"));
    llama_backend_init();
    if (strcmp(argv[1], "inspect") == 0)
        callback = run_after_first_layer;
    command = argv[3];
    if (strcmp(argv[1], "skip") == 0)
        callback = skip_experts;
    if (strcmp(argv[1], "threads") == 0)
        on_two_threads(load(argv[2], true));
    else if (strcmp(argv[1], "batches") == 0 && argc == 5)
        in_batches(load(argv[2], true), (int)strtol(argv[3], NULL, 10), (int)strtol(argv[4], NULL, 10));
    else if (strcmp(argv[1], "long") == 0)
        past_512_positions(load(argv[2], true), argv + 3);
    else if (strcmp(argv[1], "sequences") == 0)
        with_three_sequences(load(argv[2], true), argv + 3);
    else if (strcmp(argv[1], "fork") == 0)
        across_a_fork(load(argv[2], true));
    else if (strncmp(argv[1], "close", strlen("close")) == 0)
        close_between_runs(argv[2], strstr(argv[1], "child"), strstr(argv[1], "gone"));
    else if (strcmp(argv[1], "idle-child") == 0)
        leave_idle_child(load(argv[2], true));
    else if (strcmp(argv[1], "inspect") == 0)
        reload((char *[]){argv[2], NULL}, true);
    else if (strcmp(argv[1], "together") == 0)
        together(argv + 2);
    else
        reload(argv + 2, strcmp(argv[1], "copy") != 0);
    return 0;
}
