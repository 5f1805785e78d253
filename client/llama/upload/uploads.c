#include "client/llama/upload/uploads.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/processors.h"
#include "base/text.h"
#include "client/llama/model/token.h"
#include "client/llama/notice.h"

/* The scheduler sends so much of an unused expert after each run. CUDA's kernels multiply it by zero, so it
 * only must not be NaN, and zeros save reading that expert. */
#define PADDING_BYTES 512
/* A server's cores copy a few GB/s each, and so many come near to filling the fastest link. */
#define MOST_THREADS 16

/* Some or all of one slice. */
typedef struct Copy {
    const MappedTensor *weights;
    uint32_t expert;
    size_t start, size;
    Tensor *to;
    size_t offset;
} Copy;

/* The copies from one tensor, which are one stage of a request. They are sorted by expert. */
typedef struct {
    const Copy *begin, *end;
} Stage;

static bool is_intact(const void *uploads, const void *slice) {
    return expertd_verify(((const Uploads *)uploads)->hashes->model, slice) == 0;
}

void uploads_init(Uploads *uploads, Gpu gpu) {
    *uploads = (Uploads){.staging = {gpu, is_intact, uploads, MIN(cores_available(), MOST_THREADS)}};
}

void uploads_expect(const MappedTensor *weights, uint32_t n_tokens) {
    static _Atomic uint64_t n_decisions;
    Offload *offload = &weights->model->offloads[weights->group][weights->part];

    offload->order = ++n_decisions;
    offload->n_tokens = n_tokens;
}

static size_t slice_size_of(const MappedTensor *weights) {
    return weights->size / expertd_catalog_n_experts(weights->model->sessions.catalog, weights->group);
}

/* The scheduler's own copies last for one graph. Any other destination is that of --moe-cache-mib. */
static bool is_cache(const Uploads *uploads, const Tensor *to) {
    return uploads->staging.gpu.ggml->transfer.buffer_usage(to->buffer) != BUFFER_USAGE_COMPUTE;
}

static void note_failure(Uploads *uploads, const Tensor *to) {
    if (!uploads->has_failed)
        text_copy_plain(uploads->cause, sizeof(uploads->cause), error_text());
    uploads->has_failed = true;
    uploads->is_cache_spoilt |= is_cache(uploads, to);
}

bool uploads_record(Uploads *uploads, Tensor *to, const void *data, size_t offset, size_t size) {
    const MappedTensor *weights = registry_find_around(data);
    size_t at = weights ? (size_t)((const char *)data - weights->start) : 0;

    if (!weights || weights->kind != TENSOR_EXPERTS || size > weights->size - at)
        return false;

    size_t slice_size = slice_size_of(weights), end = at + size;
    int r = staging_prepare(&uploads->staging);
    if (r == 0 && at == offset && at % slice_size == 0 && size % slice_size == PADDING_BYTES) {
        end -= PADDING_BYTES;
        staging_add(&uploads->staging, (GpuWrite){NULL, to, end, PADDING_BYTES});
    }
    if (r == 0 && !RESERVE(uploads->copies, uploads->capacity, uploads->n_copies + size / slice_size + 2))
        r = fail_no_memory();
    for (size_t n; r == 0 && at < end; at += n, offset += n) {
        n = MIN(end - at, slice_size - at % slice_size);
        uploads->copies[uploads->n_copies++] =
            (Copy){weights, (uint32_t)(at / slice_size), at % slice_size, n, to, offset};
    }
    if (r < 0)
        note_failure(uploads, to);
    return true;
}

static int compare_experts(const void *a, const void *b) {
    return (int)((const Copy *)a)->expert - (int)((const Copy *)b)->expert;
}

static Stage stage_at(Uploads *uploads, const Copy *begin) {
    const Copy *end = begin;

    while (end < uploads->copies + uploads->n_copies && end->weights == begin->weights)
        end++;
    return (Stage){begin, end};
}

static bool continues_request(const UploadRequest *request, Stage stage) {
    const MappedTensor *weights = stage.begin->weights;
    uint32_t n = 0;

    if (request->n_done == request->n_parts || request->group != weights->group ||
        request->parts[request->n_done] != weights->part)
        return false;
    for (const Copy *copy = stage.begin; copy < stage.end; copy++)
        if ((copy == stage.begin || copy[-1].expert != copy->expert) &&
            (n == request->n_experts || request->experts[n++] != copy->expert))
            return false;
    return n == request->n_experts;
}

static void add_part(UploadRequest *request, uint32_t part) {
    for (uint32_t i = 0; i < request->n_parts; i++)
        if (request->parts[i] == part)
            return;
    request->parts[request->n_parts++] = part;
}

/* Each of an expert's matrices is a graph of its own. Naming the later ones now lets the daemon read them
 * while the GPU computes the first. */
static void add_expected_parts(UploadRequest *request, const Offload *offloads, uint64_t after) {
    while (after) {
        uint64_t least = 0;
        uint32_t next = 0;

        for (uint32_t part = 0; part < MAX_PARTS; part++) {
            uint64_t order = offloads[part].order;

            if (order > after && (!least || order < least)) {
                least = order;
                next = part;
            }
        }
        if (least)
            add_part(request, next);
        after = least;
    }
}

/* The scheduler decides on a whole batch before any of it runs, so later decisions are of later layers. */
static void stream_next_layer(Session *session, const MappedTensor *weights, const expertd_request *current) {
    Offload(*offloads)[MAX_PARTS] = weights->model->offloads;
    UploadRequest next = {.group = weights->group};

    while (!next.n_parts && ++next.group + 1 < session->lookahead.n_groups)
        add_expected_parts(&next, offloads[next.group], offloads[weights->group][weights->part].order);
    if (next.n_parts)
        session_stream(session, current,
                       (expertd_request){next.group, .n_parts = next.n_parts, .parts = next.parts});
}

static int begin_request(Uploads *uploads, Session *session, Stage stage) {
    const MappedTensor *weights = stage.begin->weights;
    UploadRequest *request = &session->upload;
    uint32_t n_tokens = 1;

    if (!RESERVE(request->experts, request->capacity, (size_t)(stage.end - stage.begin)))
        return fail_no_memory();
    request->group = weights->group;
    request->n_experts = request->n_parts = request->n_done = 0;
    for (const Copy *copy = stage.begin; copy < stage.end; copy++)
        if (copy == stage.begin || copy[-1].expert != copy->expert)
            request->experts[request->n_experts++] = copy->expert;

    for (Stage later = stage; later.begin < later.end && later.begin->weights->model == weights->model &&
                              later.begin->weights->group == weights->group;
         later = stage_at(uploads, later.end))
        add_part(request, later.begin->weights->part);
    if (!is_cache(uploads, stage.begin->to)) {
        const Offload *offloads = weights->model->offloads[weights->group];

        add_expected_parts(request, offloads, offloads[weights->part].order);
        n_tokens = offloads[weights->part].n_tokens;
    }

    uint64_t misses = expertd_get_counter(session->client, EXPERTD_MISSES);
    expertd_request asked = {request->group,   request->n_experts, request->experts,
                             request->n_parts, request->parts,     n_tokens};
    int r = expertd_acquire(session->model, &asked);
    if (r == 0)
        stream_next_layer(session, weights, &asked);
    request->has_misses = expertd_get_counter(session->client, EXPERTD_MISSES) > misses;
    return r;
}

static void hash_slice(const void *job, size_t index, unsigned thread) {
    const Uploads *uploads = job;

    slice_hashes_take(uploads->hashes, uploads->held.unhashed[index]);
}

/* Returns the number of bytes. */
static size_t stage_slice(Staging *staging, const expertd_slice *slice, Stage stage) {
    size_t size = 0;

    /* Every expert of the request has a copy, so this one's come no earlier. */
    for (const Copy *copy = stage.begin + slice->index; copy < stage.end && copy->expert <= slice->expert;
         copy++)
        if (copy->expert == slice->expert) {
            const char *from = (const char *)slice->data + copy->start;

            staging_add(staging, (GpuWrite){from, copy->to, copy->offset, copy->size, slice});
            size += copy->size;
        }
    return size;
}

static void upload_held(Uploads *uploads, expertd_client *client, Stage stage) {
    const HeldSlices *held = &uploads->held;
    size_t sizes[MOST_HELD_SLICES], n = held->n_slices;

    pool_share(uploads->staging.pool, hash_slice, uploads, held->n_unhashed);
    for (size_t i = 0; i < n; i++)
        sizes[i] = stage_slice(&uploads->staging, &held->slices[i], stage);
    staging_send(&uploads->staging);
    /* A stale slice comes again by itself. */
    for (size_t i = 0; i < n; i++)
        if (slice_hashes_release(uploads->hashes, &held->slices[i], is_cache(uploads, stage.begin->to)) == 0)
            expertd_count_upload(client, sizes[i]);
}

static int upload_stage(Uploads *uploads, Session *session, Stage stage) {
    UploadRequest *request = &session->upload;
    int r = continues_request(request, stage) ? 0 : begin_request(uploads, session, stage);

    uploads->hashes = &session->hashes;
    while (r >= 0 && (r = held_take(&uploads->held, uploads->hashes, PROMPT_HELD_BYTES, NULL, 0)) > 0)
        upload_held(uploads, session->client, stage);
    if (r < 0)
        return r;
    /* The daemon can use this stage's room for the next, while the GPU computes. */
    if (++request->n_done < request->n_parts && request->has_misses)
        expertd_flush(session->client);
    return 0;
}

static int serve(Uploads *uploads, Stage stage) {
    const MappedTensor *weights = stage.begin->weights;
    Session *session = NULL;
    int r = token_session(weights, &session);

    if (r == -EBADF) {
        TROUBLE_ONCE("no longer paging: %s", error_text());
        for (const Copy *copy = stage.begin; copy < stage.end; copy++)
            gpu_set(&uploads->staging.gpu, copy->to,
                    weights->start + copy->expert * slice_size_of(weights) + copy->start, copy->offset,
                    copy->size);
        return 0;
    }
    if (r < 0)
        return r;
    r = upload_stage(uploads, session, stage);
    if (r < 0)
        session_end_request(session);
    return r;
}

void uploads_flush(Uploads *uploads) {
    for (size_t first = 0, n; first < uploads->n_copies; first += n) {
        Stage stage = stage_at(uploads, uploads->copies + first);

        n = (size_t)(stage.end - stage.begin);
        qsort(uploads->copies + first, n, sizeof(Copy), compare_experts);
        if (uploads->has_failed || serve(uploads, stage) < 0)
            note_failure(uploads, stage.begin->to);
    }
    uploads->n_copies = 0;
    staging_send(&uploads->staging);
}

int uploads_take_result(Uploads *uploads) {
    if (!uploads->has_failed)
        return 0;
    if (uploads->is_cache_spoilt) {
        error_describe("the GPU's cache lacks experts: %s", uploads->cause);
        notice_loss(error_text());
    }
    uploads->has_failed = false;
    return fail(EIO, "%s", uploads->cause);
}

void uploads_deinit(Uploads *uploads) {
    staging_deinit(&uploads->staging);
    free(uploads->copies);
}
