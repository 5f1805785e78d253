#include "daemon/peer/opening.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "daemon/core/mapped.h"
#include "daemon/model/loading.h"
#include "daemon/model/pins.h"
#include "daemon/peer/admission.h"
#include "daemon/peer/mirroring.h"
#include "daemon/peer/requests.h"

/* A lookup may be on a file system that has hung. Its pins then arrive after the answer, if ever. */
#define LOOKUP_TIMEOUT (250 * MILLISECOND)

typedef struct {
    uint32_t handle;
    bool runs, is_partial;
    uint64_t mapped_bytes, lookup_deadline;
    Loading *warming;
} Opening;

static void on_checked(void *peer) {
    peer_set_backlog(peer, true);
}

static int add_extents(Peer *peer) {
    return upload_add_extents(peer->upload, peer->message->catalog_piece);
}

static int message_added(Peer *peer, int result) {
    if (result == 0 && peer->message->catalog_piece->last && !peer->failed)
        upload_check(peer->upload, on_checked, peer);
    return result;
}

int opening_add_message(Peer *peer) {
    const Wire__CatalogPiece *message = peer->message->catalog_piece;

    if (peer->observer)
        return fail(EPROTO, "an observer cannot open a model");
    if (!peer->upload)
        peer->upload = upload_new(peer->user);
    if (!peer->upload)
        return fail_no_memory();
    if (peer->upload->stage != UPLOAD_ARRIVING)
        return fail(EPROTO, "a catalog came before the previous one was answered");

    int fd = message->has_file ? channel_take_fd(&peer->channel) : -1;
    if (message->has_file && fd < 0)
        return fd;
    /* The file is about to be charged by itself. */
    charge_force(&peer->descriptors, MIN(peer->descriptors.amount, 1 + peer->channel.n_in_fds));

    int r = upload_add_message(peer->upload, message, fd);
    return r == 0 && message->n_files ? peer_defer(peer, add_extents, message_added) : message_added(peer, r);
}

bool opening_is_due(const Peer *peer) {
    return peer->upload && peer->upload->stage == UPLOAD_CHECKED;
}

static int plan_warming(Peer *peer) {
    return loading_plan_profile(((Opening *)peer->task.data)->warming);
}

/* A model that could not be warmed is opened all the same. */
static int answer(Peer *peer, int result) {
    Opening *opening = peer->task.data;
    const ModelRecord *model = peer->handles[opening->handle]->model;
    Wire__ModelOpened opened = WIRE__MODEL_OPENED__INIT;

    opened.handle = opening->handle;
    opened.model = model->id;
    if (opening->warming) {
        opening->warming->plan.only_in_use = opening->is_partial;
        loading_end(opening->warming, false, NULL);
    }
    free(opening);

    int r = channel_attach(&peer->channel, model->directory.fd);
    return r < 0 ? r : peer_answer(peer, TO_CLIENT(MODEL_OPENED, model_opened, &opened));
}

static int await_model(Peer *peer, int result) {
    Opening *opening = peer->task.data;
    ModelRecord *model = peer->handles[opening->handle]->model;

    if (cache_model_is_stale(model->cached) || (model->n_lookups && now_ns() < opening->lookup_deadline))
        return peer_defer(peer, NULL, await_model);
    if (opening->runs && !mapped_admit(peer->daemon, model, opening->mapped_bytes) && !model->has_run)
        opening->warming = loading_begin(model);
    model->has_run |= opening->runs;
    return opening->warming ? peer_defer(peer, plan_warming, answer) : answer(peer, 0);
}

static int open_handle(Peer *peer, Opening *opening) {
    int r = job_result_take(&peer->upload->outcome);

    *opening = (Opening){.runs = !peer->upload->passive,
                         .mapped_bytes = peer->upload->mapped_bytes,
                         .is_partial = peer->upload->partial,
                         .lookup_deadline = now_ns() + LOOKUP_TIMEOUT};
    while (opening->handle < MAX_MODELS_PER_CLIENT && peer->handles[opening->handle])
        opening->handle++;
    if (r == 0 && opening->handle == MAX_MODELS_PER_CLIENT)
        r = fail(EMFILE, "a client may open at most %d models", MAX_MODELS_PER_CLIENT);
    if (r == 0)
        r = admission_check_upload(peer);
    return r < 0 ? r
                 : handle_open(&peer->daemon->models, peer->upload, peer, &peer->handles[opening->handle]);
}

int opening_begin(Peer *peer) {
    Opening *opening = malloc(sizeof(*opening));
    int r = opening ? open_handle(peer, opening) : fail_no_memory();

    upload_free(peer->upload);
    peer->upload = NULL;
    if (r < 0) {
        free(opening);
        return peer_refuse(peer, r);
    }
    mirroring_begin(peer->handles[opening->handle]);
    pins_match(peer->handles[opening->handle]->model);
    peer->task.data = opening;
    return await_model(peer, 0);
}

int opening_close_model(Peer *peer, const Wire__CloseModel *message) {
    Handle *handle = peer_find_handle(peer, message->handle);

    if (!handle)
        return fail(EBADF, "there is no model with handle %u", message->handle);
    if (peer->busy == handle)
        request_end(peer);
    if (peer->latest == handle)
        peer->latest = NULL;
    peer->handles[message->handle] = NULL;
    handle_close(handle);
    return 0;
}
