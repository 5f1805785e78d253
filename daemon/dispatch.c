#include "daemon/dispatch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "daemon/admin.h"
#include "daemon/server.h"
#include "daemon/stats.h"

static int on_hello(Peer *peer, const Wire__Hello *hello) {
    const SealedMemfd *arena = &peer->server->arena.memory;
    Wire__Welcome welcome = WIRE__WELCOME__INIT;

    if (!hello->version)
        return fail(EPROTONOSUPPORT, "there is no protocol version 0");
    peer->greeted = true;
    peer->observer = hello->observer;
    text_copy_plain(peer->program, sizeof(peer->program), hello->program);
    welcome.version = MIN(hello->version, PROTOCOL_VERSION);
    welcome.arena_bytes = arena->size;
    welcome.committed_bytes = peer->server->arena.committed;
    welcome.budget_bytes = peer->server->cache.budget;

    int r = peer->observer ? 0 : channel_attach(&peer->channel, arena->fd);
    return r < 0 ? r : peer_answer(peer, TO_CLIENT(WELCOME, welcome, &welcome));
}

static int open_model(Peer *peer, CatalogUpload *upload) {
    Wire__ModelOpened opened = WIRE__MODEL_OPENED__INIT;

    if (upload->result < 0)
        return peer_refuse(peer, fail(-upload->result, "%s", upload->cause));
    while (opened.handle < MAX_MODELS_PER_CLIENT && peer->handles[opened.handle])
        opened.handle++;
    if (opened.handle == MAX_MODELS_PER_CLIENT)
        return peer_refuse(peer, fail(EMFILE, "a client may open at most %d models", MAX_MODELS_PER_CLIENT));

    int r = handle_open(&peer->server->cache, upload, peer, &peer->handles[opened.handle]);
    if (r < 0)
        return peer_refuse(peer, r);
    opened.model = handle_record(peer->handles[opened.handle])->id;
    r = channel_attach(&peer->channel, handle_record(peer->handles[opened.handle])->directory.fd);
    return r < 0 ? r : peer_answer(peer, TO_CLIENT(MODEL_OPENED, model_opened, &opened));
}

static void on_upload_checked(CatalogUpload *upload, void *owner) {
    Peer *peer = owner;
    int r = open_model(peer, upload);

    upload_free(upload);
    peer->upload = NULL;
    peer_conclude(peer, r);
}

static int on_catalog_piece(Peer *peer, const Wire__CatalogPiece *piece) {
    if (peer->observer)
        return fail(EPROTO, "an observer cannot open a model");
    if (!peer->upload)
        peer->upload = calloc(1, sizeof(CatalogUpload));
    if (!peer->upload)
        return fail_no_memory();
    if (peer->upload->checking)
        return fail(EPROTO, "a catalog came before the previous one was answered");

    int fd = piece->has_file ? channel_take_fd(&peer->channel) : -1;
    if (piece->has_file && fd < 0)
        return fd;

    int r = upload_add(peer->upload, piece, fd);
    if (r == 0 && piece->last)
        upload_check(peer->upload, on_upload_checked, peer);
    return r;
}

int dispatch_ready(Peer *peer) {
    Wire__Ready ready = WIRE__READY__INIT;
    int error = peer->busy ? peer->busy->client->request.error : 0;

    if (error) {
        ready.code = (uint32_t)error;
        ready.cause = error == EFBIG     ? "the arena, less its pins, is smaller than one slice"
                      : error == ENODATA ? "the model file has been truncated"
                                         : strerror(error);
    }
    ready.bytes_read = peer->counters.bytes_read;
    TAILQ_REMOVE(&peer->server->waiting, peer, in_waiting);
    peer->waiting = false;
    peer->active_at = now_ns();
    return peer_answer(peer, TO_CLIENT(READY, ready, &ready));
}

static void end_request(Peer *peer) {
    if (peer->busy)
        request_end(&peer->server->cache, peer->busy->client);
    peer->busy = NULL;
}

static Handle *find_handle(const Peer *peer, uint32_t number) {
    return number < MAX_MODELS_PER_CLIENT ? peer->handles[number] : NULL;
}

static int on_close_model(Peer *peer, const Wire__CloseModel *message) {
    Handle *handle = find_handle(peer, message->handle);

    if (!handle)
        return fail(EBADF, "there is no model with handle %u", message->handle);
    if (peer->busy == handle)
        end_request(peer);
    if (peer->latest == handle)
        peer->latest = NULL;
    peer->handles[message->handle] = NULL;
    handle_close(&peer->server->cache, handle);
    return 0;
}

static int on_step(Peer *peer, const Wire__Step *message) {
    Handle *handle = find_handle(peer, message->handle);
    Cache *cache = &peer->server->cache;

    if (!handle || message->group >= handle->client->model->n_groups)
        return fail(EBADF, "there is no group %u in a model with handle %u", message->group, message->handle);

    const Group *group = &handle->client->model->groups[message->group];
    if (!indices_are_distinct(message->experts, message->n_experts, group->n_experts) ||
        !indices_are_distinct(message->parts, message->n_parts, group->n_parts) ||
        (message->n_uses && message->n_uses != message->n_experts))
        return fail(EINVAL, "a step must name distinct experts and parts of its group");

    Step step = {
        .group = message->group,
        .n_tokens = MIN(MAX(message->n_tokens, 1), MAX_TOKENS),
        .experts = message->experts,
        .parts = message->parts,
        .uses = message->n_uses ? message->uses : NULL,
        .n_experts = message->n_experts,
        .n_parts = message->n_parts,
    };
    peer->latest = handle;
    if (!message->repeated) {
        size_t misses = message->request ? cache_client_count_absent(handle->client, &step) : 0;

        stats_count(peer, handle,
                    &(Wire__Counters){.hits = step.n_experts * step.n_parts - misses, .misses = misses});
    }
    if (!message->repeated && step_is_decision(&step)) {
        cache_client_observe(cache, handle->client, &step);
        model_count_step(handle->client->model, &step);
        admin_broadcast(handle, &step);
    }
    if (!message->request)
        return 0;
    end_request(peer);
    if (!request_begin(cache, handle->client, &step))
        return fail_no_memory();
    peer->busy = handle;
    return 0;
}

static int advance(CacheRequest *request, const Wire__Progress *progress) {
    if (progress->stage < request->stage || progress->stage >= request->n_items / request->stage_size)
        return fail(EINVAL, "stage %u is past or does not exist", progress->stage);
    for (size_t i = 0; i < progress->n_released; i++)
        if (progress->released[i] >= request->stage_size)
            return fail(EINVAL, "a released expert is not in the request");
    request_advance(request, progress->stage, progress->released, progress->n_released);
    return 0;
}

static int on_progress(Peer *peer, const Wire__Progress *progress) {
    int r = peer->busy ? advance(&peer->busy->client->request, progress) : 0;

    if (r == 0 && progress->wait) {
        peer->waiting = true;
        TAILQ_INSERT_TAIL(&peer->server->waiting, peer, in_waiting);
    }
    return r;
}

static void on_report(Peer *peer, const Wire__Report *report) {
    stats_count(peer, peer->latest,
                &(Wire__Counters){
                    .stall_ns = report->stall_ns,
                    .private_reads = report->private_reads,
                    .retries = report->retries,
                    .decode_ops = report->decode_ops,
                    .prefill_ops = report->prefill_ops,
                });
}

int dispatch(Peer *peer, const Wire__ToDaemon *message) {
    if (peer->greeted == (message->body_case == WIRE__TO_DAEMON__BODY_HELLO))
        return fail(EPROTO, "Hello must come first, and once");

    /* A peer that speaks has stopped waiting. It still gets its answer, so that both sides keep count. */
    int r = peer->waiting ? dispatch_ready(peer) : 0;
    if (r < 0)
        return r;

    switch (message->body_case) {
    case WIRE__TO_DAEMON__BODY_HELLO:
        return on_hello(peer, message->hello);
    case WIRE__TO_DAEMON__BODY_CATALOG_PIECE:
        return on_catalog_piece(peer, message->catalog_piece);
    case WIRE__TO_DAEMON__BODY_CLOSE_MODEL:
        return on_close_model(peer, message->close_model);
    case WIRE__TO_DAEMON__BODY_STEP:
        return on_step(peer, message->step);
    case WIRE__TO_DAEMON__BODY_PROGRESS:
        return on_progress(peer, message->progress);
    case WIRE__TO_DAEMON__BODY_FINISH:
        end_request(peer);
        return 0;
    case WIRE__TO_DAEMON__BODY_REPORT:
        on_report(peer, message->report);
        return 0;
    case WIRE__TO_DAEMON__BODY_GET_STATS:
        return stats_answer(peer);
    default:
        return admin_dispatch(peer, message);
    }
}
