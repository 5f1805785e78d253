#include "client/llama/ggml.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"

/* The order of a table changes between builds. So each method's public wrapper is called on a fake object,
 * whose every word is a stub that records its own position. It is longer than any of ggml's tables. */
/* clang-format off */
#define EACH_WORD(DO) \
    DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) \
    DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15) \
    DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) \
    DO(24) DO(25) DO(26) DO(27) DO(28) DO(29) DO(30) DO(31)
/* clang-format on */

static _Thread_local int n_calls, called_word;
static _Thread_local uintptr_t answer;

static uintptr_t note_call(int word) {
    n_calls++;
    called_word = word;
    return answer;
}

/* With this alignment the first byte of each word is zero, so a flag that follows a table reads as false. */
#define DEFINE_STUB(word)                                                                                    \
    __attribute__((aligned(256))) static uintptr_t stub_##word(void) {                                       \
        return note_call(word);                                                                              \
    }
#define NAME_STUB(word) stub_##word,

EACH_WORD(DEFINE_STUB)

typedef void (*Wrapper)(void *, void *, void *, void *, void *);

static int word_called_by(Wrapper wrapper, Method method) {
    uintptr_t (*fake[])(void) = {EACH_WORD(NAME_STUB)};
    uint64_t output[128] = {0};
    Tensor from = {.ne = {1, 1, 1, 1}, .nb = {4, 4, 4, 4}, .data = output}, to = from;

    n_calls = 0;
    /* If a copy is declined, its wrapper goes on to the tensors' buffers. */
    answer = method == METHOD_COPY_ASYNC;
    if (method == METHOD_COPY_ASYNC)
        wrapper(fake, fake, &from, &to, NULL);
    else if (method == METHOD_SET_ASYNC)
        wrapper(fake, &to, output, NULL, NULL);
    else /* The others take at most two more words, which they pass on, or fill if they are output. */
        wrapper(fake, output, output, NULL, NULL);
    return n_calls == 1 ? called_word : -1;
}

static int learn_methods(Ggml *ggml, const Library *library, Method first, Method end) {
    static const char *const wrappers[N_METHODS] = {
        [METHOD_GET_MEMORY] = "ggml_backend_dev_memory",
        [METHOD_GET_PROPS] = "ggml_backend_dev_get_props",
        [METHOD_INIT_BACKEND] = "ggml_backend_dev_init",
        [METHOD_HOST_BUFFER_TYPE] = "ggml_backend_dev_host_buffer_type",
        [METHOD_SUPPORTS_OP] = "ggml_backend_dev_supports_op",
        [METHOD_OFFLOAD_OP] = "ggml_backend_dev_offload_op",
        [METHOD_ALLOC_BUFFER] = "ggml_backend_buft_alloc_buffer",
        [METHOD_GRAPH_COMPUTE] = "ggml_backend_graph_compute_async",
        [METHOD_SET_ASYNC] = "ggml_backend_tensor_set_async",
        [METHOD_COPY_ASYNC] = "ggml_backend_tensor_copy_async",
        [METHOD_SYNCHRONIZE] = "ggml_backend_synchronize",
        [METHOD_FREE] = "ggml_backend_free",
    };

    for (Method method = first; method < end; method++) {
        void *wrapper = library_function(library, wrappers[method]);

        if (!wrapper)
            return fail(ENOENT, "%s is missing", wrappers[method]);
        /* The first word is a name or a backend's GUID, so it is never the one that is looked for. */
        ggml->method_at[method] = word_called_by(wrapper, method);
        if (ggml->method_at[method] <= 0)
            return fail(ENOTSUP, "its %s is not what expertd knows", wrappers[method]);
    }
    return 0;
}

typedef struct {
    void *(*init)(InitParams);
    void (*free)(void *context);
    size_t (*tensor_overhead)(void);
    Tensor *(*new_tensor)(void *context, int type, int64_t, int64_t, int64_t);
    Tensor *(*set_name)(Tensor *, const char *);
    Tensor *(*get_rows)(void *context, Tensor *, Tensor *);
    Tensor *(*mul_mat)(void *context, Tensor *, Tensor *);
    Tensor *(*mul_mat_id)(void *context, Tensor *, Tensor *, Tensor *);
    Tensor *(*attention)(void *context, Tensor *, Tensor *, Tensor *, Tensor *mask, float, float, float);
    Tensor *(*custom)(void *context, int type, int64_t, int64_t, int64_t, int64_t, Tensor **, int,
                      CustomFunction, int n_tasks, void *userdata);
    Graph *(*new_graph)(void *context, size_t size, bool gradients);
    void (*expand)(Graph *, Tensor *);
    Tensor **(*graph_nodes)(Graph *);
} Builders;

static void do_nothing(Tensor *node, int thread, int n_threads, void *userdata) {}

/* Returns -1 unless the op comes before the custom one. A static build may have inlined its function away. */
static int op_called(const Ggml *ggml, const char *name) {
    int op = ggml->op_custom;

    while (op >= 0 && strcmp(ggml->op_name(op), name) != 0)
        op--;
    return op;
}

/* Builds a few nodes with the library, and reads them back through our declarations. Returns what differs. */
static const char *learn_layout(Ggml *ggml, const Builders *build, void *context) {
    Tensor *weights = build->new_tensor(context, TYPE_F32, 32, 4, 2);
    Tensor *input = build->new_tensor(context, TYPE_F32, 32, 1, 3);
    Tensor *ids = build->new_tensor(context, TYPE_I32, 1, 3, 1);
    Tensor *node = build->set_name(build->mul_mat_id(context, weights, input, ids), "probe");

    if (node->src[0] != weights || node->src[2] != ids || node->ne[0] != 4 || weights->nb[2] != 512 ||
        ids->type != TYPE_I32 || !weights->data || strncmp(node->name, "probe", SHORT_NAME) != 0)
        return "struct ggml_tensor";

    Tensor *custom = build->custom(context, TYPE_F32, 1, 1, 1, 1, NULL, 0, do_nothing, ALL_THREADS, ggml);
    CustomParams params;
    memcpy(&params, custom->op_params, sizeof(params));
    if (params.function != do_nothing || params.n_tasks != ALL_THREADS || params.userdata != ggml)
        return "struct ggml_custom_op_params";

    Graph *graph = build->new_graph(context, 8, false);
    build->expand(graph, node);
    if (graph->size != 8 || graph->n_nodes != 1 || graph->nodes != build->graph_nodes(graph))
        return "struct ggml_cgraph";

    ggml->op_get_rows = build->get_rows(context, input, ids)->op;
    ggml->op_mul_mat = build->mul_mat(context, weights, weights)->op;
    ggml->op_mul_mat_id = node->op;
    ggml->op_attention = build->attention(context, input, input, input, NULL, 1, 0, 0)->op;
    ggml->op_custom = custom->op;
    ggml->op_add = op_called(ggml, "ADD");
    ggml->op_mul = op_called(ggml, "MUL");
    ggml->op_view = op_called(ggml, "VIEW");
    ggml->compute_flag = node->flags;
    /* The list of nodes follows the structure. */
    ggml->has_graph_uid = (void *)graph->nodes == graph + 1 && !graph->uid;
    return NULL;
}

typedef struct {
    const char *name;
    void *pointer; /* to a function pointer of any type */
} Function;

static int resolve_all(const Function *functions, size_t n, const Library *library) {
    for (size_t i = 0; i < n; i++) {
        void *function = library_function(library, functions[i].name);

        if (!function)
            return fail(ENOENT, "%s is missing", functions[i].name);
        memcpy(functions[i].pointer, &function, sizeof(function));
    }
    return 0;
}

static int resolve_transfer(TransferFunctions *transfer, const Library *library) {
    const Function functions[] = {
        {"ggml_nbytes", &transfer->n_bytes},
        {"ggml_backend_tensor_set", &transfer->set},
        {"ggml_backend_cpu_buffer_type", &transfer->cpu_buffer_type},
        {"ggml_backend_buft_alloc_buffer", &transfer->buffer_new},
        {"ggml_backend_buffer_get_base", &transfer->buffer_base},
        {"ggml_backend_buffer_get_usage", &transfer->buffer_usage},
        {"ggml_backend_buffer_free", &transfer->buffer_free},
        {"ggml_backend_event_new", &transfer->event_new},
        {"ggml_backend_event_record", &transfer->event_record},
        {"ggml_backend_event_synchronize", &transfer->event_synchronize},
        {"ggml_backend_event_free", &transfer->event_free},
    };

    return resolve_all(functions, N_ELEMENTS(functions), library);
}

static int resolve(Ggml *ggml, Builders *build, const Library *library) {
    const Function functions[] = {
        {"ggml_backend_dev_type", &ggml->device_type},
        {"ggml_backend_dev_buffer_type", &ggml->device_buffer_type},
        {"ggml_backend_dev_host_buffer_type", &ggml->device_host_buffer_type},
        {"ggml_backend_dev_get_props", &ggml->device_props},
        {"ggml_backend_buffer_is_host", &ggml->buffer_is_host},
        {"ggml_op_name", &ggml->op_name},
        {"ggml_row_size", &ggml->row_size},
        {"ggml_type_size", &ggml->type_size},
        {"ggml_init", &build->init},
        {"ggml_free", &build->free},
        {"ggml_tensor_overhead", &build->tensor_overhead},
        {"ggml_new_tensor_3d", &build->new_tensor},
        {"ggml_set_name", &build->set_name},
        {"ggml_get_rows", &build->get_rows},
        {"ggml_mul_mat", &build->mul_mat},
        {"ggml_mul_mat_id", &build->mul_mat_id},
        {"ggml_flash_attn_ext", &build->attention},
        {"ggml_custom_4d", &build->custom},
        {"ggml_new_graph_custom", &build->new_graph},
        {"ggml_build_forward_expand", &build->expand},
        {"ggml_graph_nodes", &build->graph_nodes},
    };

    return resolve_all(functions, N_ELEMENTS(functions), library);
}

/* A tensor's overhead is its own size and that of struct ggml_object. */
static const char *check_layout(Ggml *ggml, const Builders *build) {
    const size_t object_header = 32, size = build->tensor_overhead() - object_header;

    if (size != sizeof(Tensor) && size != sizeof(Tensor) - (LONG_NAME - SHORT_NAME))
        return "struct ggml_tensor";

    void *context = build->init((InitParams){.mem_size = 64 * KIB});
    const char *mismatch = context ? learn_layout(ggml, build, context) : "ggml_init";
    build->free(context);
    return mismatch;
}

int ggml_learn(Ggml *ggml, const Library *library) {
    Builders build;

    *ggml = (Ggml){0};

    int r = resolve(ggml, &build, library);
    if (r < 0)
        return r;

    const char *mismatch = check_layout(ggml, &build);
    if (mismatch)
        return fail(ENOTSUP, "its %s is not what expertd knows", mismatch);
    resolve_all(&(Function){"ggml_op_desc", &ggml->op_description}, 1, library);
    resolve_all((Function[]){{"ggml_backend_dev_backend_reg", &ggml->device_registry},
                             {"ggml_backend_reg_get_proc_address", &ggml->registry_function}},
                2, library);
    /* Paging on the CPU can do without the methods from METHOD_SET_ASYNC on. */
    ggml->can_upload = resolve_transfer(&ggml->transfer, library) == 0 &&
                       learn_methods(ggml, library, METHOD_SET_ASYNC, N_METHODS) == 0;
    return learn_methods(ggml, library, 0, METHOD_SET_ASYNC);
}

/* A backend ends with its device and its context. The setter shows whether the context starts with the
 * number of threads. A new backend has ggml's small default, so a large value is something else. */
void ggml_learn_threads(Ggml *ggml, void *device, void *backend) {
    const int most_words = 64; /* This only ends the search in a backend that does not name its device. */
    void (*set)(void *backend, int n_threads) =
        ggml->registry_function
            ? ggml->registry_function(ggml->device_registry(device), "ggml_backend_set_n_threads")
            : NULL;
    void **words = backend;
    int at = ggml->method_at[METHOD_GRAPH_COMPUTE];

    while (set && at < most_words && words[at] != device)
        at++;

    const int *setting = set && at < most_words ? words[at + 1] : NULL;
    if (!setting || *setting < 1 || *setting > UINT8_MAX)
        return;

    int usual = *setting;
    set(backend, usual + 1);
    if (*setting != usual + 1)
        return;
    set(backend, usual);
    ggml->context_at = at + 1;
}

Tensor ggml_tensor_over(const Ggml *ggml, int type, int64_t ne0, int64_t ne1, int64_t ne2, const void *data) {
    size_t row = ggml->row_size(type, ne0), plane = row * (size_t)ne1;

    return (Tensor){
        .type = type,
        .ne = {ne0, ne1, ne2, 1},
        .nb = {ggml->type_size(type), row, plane, plane * (size_t)ne2},
        .flags = ggml->compute_flag,
        .data = (void *)data,
    };
}
