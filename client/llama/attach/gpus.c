#include "client/llama/attach/gpus.h"

#include <stdlib.h>

#include "base/error.h"
#include "client/llama/attach/graph.h"
#include "client/llama/model/token.h"
#include "client/llama/notice.h"
#include "client/llama/upload/uploads.h"

/* As in ggml, only one thread uses a backend at a time. */
typedef struct Attached Attached;
struct Attached {
    Attached *next;
    _Atomic(void *) backend; /* NULL if the record is free for another */
    Uploads uploads;

    bool (*copy_async)(void *from_backend, void *backend, const Tensor *from, Tensor *to);
    int (*compute)(void *backend, Graph *graph);
    void (*free)(void *backend);
};

/* Records are used again but never freed, so the list is read without a lock. */
static _Atomic(Attached *) records;

static Attached *record_of(const void *backend) {
    Attached *record = records;

    while (record->backend != backend)
        record = record->next;
    return record;
}

static Attached *record_claim(void *backend) {
    Attached *record;

    for (record = records; record; record = record->next)
        if (atomic_compare_exchange_strong(&record->backend, &(void *){NULL}, backend))
            return record;
    if (!(record = calloc(1, sizeof(*record))))
        return NULL;
    record->backend = backend;
    while (!atomic_compare_exchange_weak(&records, &record->next, record))
        continue;
    return record;
}

/* The copy callback, the scheduler of older builds and --moe-cache-mib all upload with this. */
static void set_async(void *backend, Tensor *to, const void *data, size_t offset, size_t size) {
    Uploads *uploads = &record_of(backend)->uploads;

    if (!uploads_record(uploads, to, data, offset, size))
        gpu_set(&uploads->staging.gpu, to, data, offset, size);
}

/* The scheduler tries this for a whole tensor, before it copies through the destination's buffer. */
static bool copy_async(void *from_backend, void *backend, const Tensor *from, Tensor *to) {
    Attached *record = record_of(backend);
    const Ggml *ggml = record->uploads.staging.gpu.ggml;

    /* An address on a device may equal one of this process. */
    if (from->buffer && ggml->buffer_is_host(from->buffer) &&
        uploads_record(&record->uploads, to, from->data, 0, ggml->transfer.n_bytes(from)))
        return true;
    return record->copy_async && record->copy_async(from_backend, backend, from, to);
}

static void synchronize(void *backend) {
    Uploads *uploads = &record_of(backend)->uploads;

    uploads_flush(uploads);
    gpu_synchronize(&uploads->staging.gpu);
}

static int compute(void *backend, Graph *graph) {
    Attached *record = record_of(backend);

    graph_note_gpu(record->uploads.staging.gpu.ggml, graph);
    uploads_flush(&record->uploads);
    if (uploads_take_result(&record->uploads) == 0)
        return token_note_graph(graph, record->compute(backend, graph));
    notice_trouble("%s", error_text());
    return token_note_graph(graph, STATUS_FAILED);
}

static void free_backend(void *backend) {
    Attached *record = record_of(backend);
    const Gpu *gpu = &record->uploads.staging.gpu;
    void (*original)(void *) = record->free;

    uploads_deinit(&record->uploads);
    *ggml_method(gpu->ggml, backend, METHOD_SYNCHRONIZE) = gpu->synchronize;
    record->backend = NULL;
    original(backend);
}

static void *exchange(const Ggml *ggml, void *backend, Method method, void *hook) {
    return __atomic_exchange_n(ggml_method(ggml, backend, method), hook, __ATOMIC_RELAXED);
}

void gpu_attach(const Ggml *ggml, void *device, void *backend) {
    Attached *record = record_claim(backend);

    if (!record)
        return;

    Gpu gpu = {ggml, device, backend, exchange(ggml, backend, METHOD_SET_ASYNC, set_async)};
    /* Other backends take an empty method to mean that this one never works in the background. */
    if (*ggml_method(ggml, backend, METHOD_SYNCHRONIZE))
        gpu.synchronize = exchange(ggml, backend, METHOD_SYNCHRONIZE, synchronize);
    uploads_init(&record->uploads, gpu);
    record->copy_async = exchange(ggml, backend, METHOD_COPY_ASYNC, copy_async);
    record->compute = exchange(ggml, backend, METHOD_GRAPH_COMPUTE, compute);
    record->free = exchange(ggml, backend, METHOD_FREE, free_backend);
}
