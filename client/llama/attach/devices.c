#include "client/llama/attach/devices.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "client/llama/attach/gpus.h"
#include "client/llama/attach/graph.h"
#include "client/llama/model/loading.h"
#include "client/llama/model/token.h"
#include "client/llama/notice.h"
#include "client/llama/saver.h"
#include "client/llama/upload/uploads.h"
#include "proto/exchange.h"

/* Only a daemon that has stalled takes so long, and the load then goes on without its answer. */
#define ANSWER_TIMEOUT (3 * SECOND)
/* The GPU's and the host's free memory are read in turn, so they may differ by one part in this. */
#define TOLERANCE 64
/* This is many times what any build's properties take. */
#define PROPS_BYTES 1024

/* The start of a device's properties. */
typedef struct {
    const char *name, *description;
    size_t free, total;
} Props;

/* A device or a buffer type, with the functions that it had. */
typedef struct Patched Patched;
struct Patched {
    Patched *next;
    const void *object;
    _Atomic(const void *) guid; /* It is the first word of each backend of a CPU device. */
    Ggml ggml;
    int type;
    /* These are learnt when llama.cpp asks for the properties. Asking makes a context on a CUDA device. */
    atomic_bool turns_mmap_off;
    _Atomic uint64_t own_bytes; /* what the firmware keeps from the host for an integrated GPU */

    void (*get_memory)(void *device, size_t *free, size_t *total);
    void (*get_props)(void *device, void *props);
    void *(*init_backend)(void *device, const char *parameters);
    void *(*host_buffer_type)(void *device);
    bool (*supports_op)(void *device, const Tensor *node);
    bool (*offload_op)(void *device, const Tensor *node);
    void *(*alloc_buffer)(void *buffer_type, size_t size);
    void (*free_backend)(void *backend);
};

/* The list only grows, so it is read without a lock. A record is in it before any hook can ask for it, and
 * the newest comes first in case an address is used again. */
static _Atomic(Patched *) patched;
static pthread_mutex_t patching = PTHREAD_MUTEX_INITIALIZER;

static Patched *record_of(const void *key) {
    Patched *record = patched;

    while (record->object != key && record->guid != key)
        record = record->next;
    return record;
}

/* The loader tries each weight in a nameless node, to choose its buffer. The scheduler's nodes have names. */
static bool is_loaders_trial(const Tensor *node) {
    return !node->name[0];
}

static const Tensor *unloaded_experts(const Ggml *ggml, const Tensor *node) {
    const Tensor *weights = node->op == ggml->op_mul_mat_id ? node->src[0] : NULL;

    return weights && !weights->data && weights->buffer &&
                   gguf_is_experts(weights->name, (uint64_t)weights->ne[2], (uint64_t)weights->ne[3])
               ? weights
               : NULL;
}

static const MappedTensor *paged_experts(const Ggml *ggml, const Tensor *node) {
    /* llama.cpp also asks about nodes that have no weights. */
    const MappedTensor *weights =
        node->op == ggml->op_mul_mat_id && node->src[0] ? registry_find(node->src[0]->data) : NULL;

    return weights && weights->kind == TENSOR_EXPERTS ? weights : NULL;
}

static bool has_weights_off_host(const Ggml *ggml, const Tensor *node) {
    const Tensor *weights = node->src[0];

    return weights && !weights->data && weights->buffer && !ggml->buffer_is_host(weights->buffer);
}

static bool supports_op(void *device, const Tensor *node) {
    const Patched *record = record_of(device);
    const Tensor *experts = loading_is_left_to_stock() ? NULL : unloaded_experts(&record->ggml, node);

    if (is_loaders_trial(node))
        loading_note_trial();
    /* The CPU's other buffers hold repacked copies in private memory, where experts could not be paged. */
    if (record->type == DEVICE_CPU && has_weights_off_host(&record->ggml, node) &&
        (experts || (is_loaders_trial(node) && loading_forbids_repacking())))
        return false;
    if (experts && record->turns_mmap_off && loading_exceeds_memory(record->own_bytes)) {
        NOTICE_ONCE("the experts stay on the CPU: the model is larger than memory, which the GPU shares");
        return false;
    }
    if (experts && record->type == DEVICE_CPU && is_loaders_trial(node))
        loading_note_experts(experts);

    bool is_supported = record->supports_op(device, node);
    if (is_supported && experts && is_loaders_trial(node) && !record->ggml.buffer_is_host(experts->buffer))
        loading_note_upload(experts);
    /* Only that device gives stock's bits, so it keeps the node. */
    if (is_supported && record->type == DEVICE_ACCELERATOR && paged_experts(&record->ggml, node))
        TROUBLE_ONCE(
            "not paging large batches: an accelerator such as ZenDNN reads their experts through the page "
            "cache; use a llama.cpp without that backend");
    return is_supported;
}

/* --fit compares this with the whole model's size, and would cut the context to make room for experts that
 * will never be in this process. */
static void get_cpu_memory(void *device, size_t *free, size_t *total) {
    record_of(device)->get_memory(device, free, total);
    *free = loading_memory_to_fit(*free);
    *total = loading_memory_to_fit(*total);
}

/* What the arena would give back. It is 0 without a daemon. */
static uint64_t yielding_bytes(void) {
    Wire__GetStats question = WIRE__GET_STATS__INIT;
    Wire__ToClient *welcome = NULL, *answer = NULL;
    uint64_t deadline = now_ns() + ANSWER_TIMEOUT, bytes = 0;
    Channel channel;

    if (exchange_begin(&channel, NULL, ROLE_OBSERVER) == 0 &&
        exchange_receive(&channel, deadline, WIRE__TO_CLIENT__BODY_WELCOME, &welcome) == 0 &&
        channel_queue(&channel, &TO_DAEMON(GET_STATS, get_stats, &question)->base) == 0 &&
        exchange_receive(&channel, deadline, WIRE__TO_CLIENT__BODY_STATS, &answer) == 0) {
        const Wire__Stats *stats = answer->stats;

        bytes =
            stats->committed_bytes - MIN(stats->committed_bytes, MAX(stats->min_bytes, stats->pinned_bytes));
    }
    wire__to_client__free_unpacked(welcome, NULL);
    wire__to_client__free_unpacked(answer, NULL);
    channel_deinit(&channel);
    return bytes;
}

/* CUDA gives the host's available memory as an integrated GPU's free memory, so a full arena would look like
 * a full GPU. */
static void get_integrated_memory(void *device, size_t *free, size_t *total) {
    record_of(device)->get_memory(device, free, total);

    uint64_t available = memory_read("").host_available;
    bool is_hosts = MAX(*free, available) - MIN(*free, available) <= available / TOLERANCE;
    if (is_hosts && *free < *total)
        *free = MIN(*free + yielding_bytes(), *total);
}

static void get_props(void *device, void *props) {
    Patched *record = record_of(device);
    bool *supports_mmap = (bool *)props + record->ggml.mmap_support_at;

    record->get_props(device, props);
    if (*supports_mmap)
        return;

    size_t total = ((const Props *)props)->total;
    record->own_bytes = total - MIN(total, memory_read("").host_total);
    record->turns_mmap_off = true;
    if (loading_has_experts()) {
        NOTICE_ONCE("mmap stays on, though llama.cpp's default is to turn it off for an integrated GPU");
        *supports_mmap = true;
    }
}

/* The scheduler's questions show which of a layer's matrices it will upload, and in which order. */
static bool offload_op(void *device, const Tensor *node) {
    const Patched *record = record_of(device);
    const MappedTensor *weights = paged_experts(&record->ggml, node);

    if (!record->offload_op(device, node))
        return false;
    if (!weights)
        return true;
    if (record->ggml.can_upload)
        uploads_expect(weights, (uint32_t)node->ne[2]);
    else
        NOTICE_ONCE("prompts stay on the CPU: this build hides the functions that upload experts to a GPU");
    return record->ggml.can_upload;
}

static int compute(void *backend, Graph *graph) {
    token_enter_context(backend);
    return token_note_graph(graph, graph_compute(&record_of(*(void **)backend)->ggml, backend, graph));
}

static void free_cpu_backend(void *backend) {
    token_leave_context(backend);
    saver_note_context(-1);
    record_of(*(void **)backend)->free_backend(backend);
}

static void *init_gpu_backend(void *device, const char *parameters) {
    const Patched *record = record_of(device);
    void *backend = record->init_backend(device, parameters);

    if (backend) {
        gpu_attach(&record->ggml, device, backend);
        sessions_expect_gpu();
    }
    return backend;
}

static void *init_cpu_backend(void *device, const char *parameters) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    Patched *record = record_of(device);
    void *backend = record->init_backend(device, parameters);

    loading_note_context();
    if (!backend)
        return NULL;

    void **method = ggml_method(&record->ggml, backend, METHOD_GRAPH_COMPUTE);
    void **free_method = ggml_method(&record->ggml, backend, METHOD_FREE);
    if (!record->guid) {
        pthread_mutex_lock(&lock);
        if (!record->guid) {
            record->ggml.compute = *method;
            record->free_backend = *free_method;
            ggml_learn_threads(&record->ggml, device, backend);
            record->guid = *(void **)backend;
        }
        pthread_mutex_unlock(&lock);
    }
    if (record->guid && record->guid == *(void **)backend && *method == record->ggml.compute) {
        *method = compute;
        *free_method = free_cpu_backend;
        saver_note_context(1);
    }
    return backend;
}

static void *alloc_buffer(void *buffer_type, size_t size) {
    return loading_admit_buffer(size) ? record_of(buffer_type)->alloc_buffer(buffer_type, size) : NULL;
}

static Patched *record_new(const Ggml *ggml, void *object) {
    Patched *record = calloc(1, sizeof(*record));

    if (record)
        *record = (Patched){.next = patched, .object = object, .ggml = *ggml};
    return record;
}

static void replace(void **method, void *hook) {
    __atomic_store_n(method, hook, __ATOMIC_RELEASE);
}

/* It only makes a notice come earlier, so a buffer type that cannot be changed is passed over. */
static void attach_buffer_type(const Ggml *ggml, void *type) {
    void **method = type ? ggml_method(ggml, type, METHOD_ALLOC_BUFFER) : NULL;
    Patched *record =
        method && *method != alloc_buffer && !address_is_constant(method) ? record_new(ggml, type) : NULL;

    if (!record)
        return;
    record->alloc_buffer = *method;
    patched = record;
    replace(method, alloc_buffer);
}

/* Vulkan starts its first device for this, so it is left to llama.cpp to ask. */
static void *host_buffer_type(void *device) {
    const Patched *record = record_of(device);
    void *type = record->host_buffer_type(device);

    pthread_mutex_lock(&patching);
    attach_buffer_type(&record->ggml, type);
    pthread_mutex_unlock(&patching);
    return type;
}

/* The properties hold five flags, of which a CPU sets the third and the last. Older builds have only four. */
void device_learn_props(Ggml *ggml, void *device) {
    static const bool of_cpu[] = {false, false, true, false, true};
    _Alignas(void *) char props[PROPS_BYTES] = {0};
    /* The sizes could be any bytes. */
    const size_t first = sizeof(Props);

    ggml->device_props(device, props);

    const char *flags = memmem(props + first, sizeof(props) - first, of_cpu, sizeof(of_cpu));
    ggml->mmap_support_at = flags ? (size_t)(flags - props) + sizeof(of_cpu) - 1 : 0;
}

static int attach_locked(const Ggml *ggml, void *device) {
    if (*ggml_method(ggml, device, METHOD_SUPPORTS_OP) == supports_op)
        return 0;
    if (address_is_constant(device))
        return fail(ENOTSUP, "its devices' function tables are read-only");

    Patched *record = record_new(ggml, device);
    if (!record)
        return fail_no_memory();
    record->type = ggml->device_type(device);
    record->get_memory = *ggml_method(ggml, device, METHOD_GET_MEMORY);
    record->get_props = *ggml_method(ggml, device, METHOD_GET_PROPS);
    record->init_backend = *ggml_method(ggml, device, METHOD_INIT_BACKEND);
    record->host_buffer_type = *ggml_method(ggml, device, METHOD_HOST_BUFFER_TYPE);
    record->supports_op = *ggml_method(ggml, device, METHOD_SUPPORTS_OP);
    record->offload_op = *ggml_method(ggml, device, METHOD_OFFLOAD_OP);
    if (!ggml->traits_of)
        record->ggml.traits_of = function_beside(record->init_backend, TRAITS_FUNCTION);
    if (record->ggml.traits_of && !cpu_traits_are_known(record->ggml.traits_of))
        record->ggml.traits_of = NULL;
    patched = record;

    replace(ggml_method(ggml, device, METHOD_SUPPORTS_OP), supports_op);
    if (record->offload_op)
        replace(ggml_method(ggml, device, METHOD_OFFLOAD_OP), offload_op);
    if (record->type == DEVICE_CPU) {
        replace(ggml_method(ggml, device, METHOD_GET_MEMORY), get_cpu_memory);
        replace(ggml_method(ggml, device, METHOD_INIT_BACKEND), init_cpu_backend);
        attach_buffer_type(ggml, ggml->device_buffer_type(device));
        return 0;
    }
    if (ggml->can_upload)
        replace(ggml_method(ggml, device, METHOD_INIT_BACKEND), init_gpu_backend);
    if (ggml->mmap_support_at)
        replace(ggml_method(ggml, device, METHOD_GET_PROPS), get_props);
    if (record->type == DEVICE_INTEGRATED)
        replace(ggml_method(ggml, device, METHOD_GET_MEMORY), get_integrated_memory);
    if (record->host_buffer_type)
        replace(ggml_method(ggml, device, METHOD_HOST_BUFFER_TYPE), host_buffer_type);
    return 0;
}

int device_attach(const Ggml *ggml, void *device) {
    pthread_mutex_lock(&patching);

    int r = attach_locked(ggml, device);
    pthread_mutex_unlock(&patching);
    return r;
}
