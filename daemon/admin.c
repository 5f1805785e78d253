#include "daemon/admin.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "cache/background.h"
#include "daemon/model/pins.h"
#include "daemon/model/state_files.h"
#include "daemon/server.h"
#include "proto/messages.h"

/* Loaded experts count as if this share of tokens chose them, so that they do not evict each other. */
#define LOADED_SHARE 0.02F
#define MOST_GROUPS 1024

static bool is_admin(const Peer *peer) {
    gid_t wanted = peer->server->settings.admin_group, groups[MOST_GROUPS];
    socklen_t size = sizeof(groups);

    if (peer->credentials.uid == 0 || peer->credentials.uid == geteuid() || peer->credentials.gid == wanted)
        return true;
    if (wanted == NO_GROUP || getsockopt(peer->channel.fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        return false;
    for (size_t i = 0; i < size / sizeof(gid_t); i++)
        if (groups[i] == wanted)
            return true;
    return false;
}

static int require_admin(const Peer *peer, const char *action) {
    return is_admin(peer) ? 0 : fail(EPERM, "only root, the daemon's owner or its AdminGroup may %s", action);
}

static int check_experts(const Model *model, const uint32_t *experts, size_t n) {
    uint32_t n_all = model_record(model)->state->n_experts;
    bool *seen = calloc(n_all, sizeof(bool));
    int r = seen ? 0 : fail_no_memory();

    for (size_t i = 0; r == 0 && i < n; i++) {
        if (experts[i] >= n_all || seen[experts[i]])
            r = fail(EINVAL, "experts must be distinct and below %u", n_all);
        else
            seen[experts[i]] = true;
    }
    free(seen);
    return r;
}

/* NULL, with the cause recorded, unless the model exists and has those experts. */
static Model *find_model(const Peer *peer, uint64_t id, const uint32_t *experts, size_t n_experts) {
    Model *model;

    TAILQ_FOREACH (model, &peer->server->cache.store.models, link)
        if (model_record(model)->id == id)
            return check_experts(model, experts, n_experts) < 0 ? NULL : model;
    error_describe("the daemon no longer has that model");
    return NULL;
}

static int on_pin(Peer *peer, const Wire__Pin *message, Wire__Done *done) {
    Model *model = find_model(peer, message->model, message->experts, message->n_experts);
    Cache *cache = &peer->server->cache;

    if (!model)
        return -EINVAL;
    if (strlen(message->path) >= PATH_MAX)
        return fail(ENAMETOOLONG, "the model's path is too long");
    if (message->remove)
        return pins_remove(cache, model, peer->credentials.uid, is_admin(peer), message, done);
    return pins_add(cache, model, peer->credentials.uid, message, done);
}

static int on_load(Peer *peer, const Wire__Load *message, Wire__Done *done) {
    Model *model = find_model(peer, message->model, message->experts, message->n_experts);
    Cache *cache = &peer->server->cache;

    if (!model)
        return -EINVAL;

    float *shares = calloc(model_record(model)->state->n_experts, sizeof(float));
    size_t n = shares ? background_begin(cache, model, BACKGROUND_LOAD, message->experts, message->n_experts)
                      : SIZE_MAX;
    if (n != SIZE_MAX) {
        for (size_t i = 0; i < n; i++) {
            shares[message->experts[i]] = LOADED_SHARE;
            done_add_expert(done, model, message->experts[i]);
        }
        model_suggest(cache, model, shares);
    }
    free(shares);
    return n == SIZE_MAX ? fail_no_memory() : 0;
}

static void evict_from(Store *store, Model *model, const Wire__Evict *message, Wire__Done *done) {
    size_t n = message->n_experts ? message->n_experts : model_record(model)->state->n_experts;
    const SliceRef *ref;

    background_cancel(model);
    for (uint32_t i = 0; i < n; i++) {
        uint64_t before = done->bytes;

        for (uint32_t part = 0;
             (ref = model_expert_part(model, message->n_experts ? message->experts[i] : i, part)); part++) {
            Slice *slice = ref->slice;

            if (slice->state == SLICE_RESIDENT && !slice->n_pins && !slice->n_leases &&
                !slice->n_reservations) {
                store_evict(store, slice);
                done->bytes += slice->length;
            }
        }
        done->experts += done->bytes > before;
    }
}

static int on_evict(Peer *peer, const Wire__Evict *message, Wire__Done *done) {
    Store *store = &peer->server->cache.store;
    Model *model;

    if (!message->model && !message->n_experts) {
        TAILQ_FOREACH (model, &store->models, link)
            evict_from(store, model, message, done);
    } else if ((model = find_model(peer, message->model, message->experts, message->n_experts))) {
        evict_from(store, model, message, done);
    } else {
        return -EINVAL;
    }
    models_tidy(&peer->server->cache);
    return 0;
}

static int on_resize(Peer *peer, const Wire__Resize *message, Wire__Done *done) {
    int r = require_admin(peer, "resize the arena");

    if (r == 0)
        r = server_resize(peer->server, message->arena_bytes);
    done->bytes = peer->server->cache.budget;
    return r;
}

static int on_put_profile(Peer *peer, const Wire__PutProfile *message, Wire__Done *done) {
    Model *model = find_model(peer, message->model, NULL, 0);

    if (!model || !message->profile)
        return model ? fail(EINVAL, "the profile is missing") : -EINVAL;

    ModelState *state = model_record(model)->state;
    int r = model_state_put_profile(state, message->profile);
    if (r < 0)
        return r;
    state->changed[STATE_PROFILE] = true;
    model_state_save(state);
    model_warm(&peer->server->cache, model, BACKGROUND_LOAD, done);
    return 0;
}

static uint8_t residence_of(const Model *model, uint32_t expert) {
    uint32_t n_parts = 0, n_resident = 0;
    const SliceRef *ref;

    for (; (ref = model_expert_part(model, expert, n_parts)); n_parts++)
        n_resident += ref->slice->state == SLICE_RESIDENT;
    if (n_resident < n_parts)
        return n_resident ? RESIDENCE_IN_PART : RESIDENCE_ABSENT;
    return model_expert_part(model, expert, 0)->pinned ? RESIDENCE_PINNED : RESIDENCE_RESIDENT;
}

static int answer_usage(Peer *peer, const Wire__GetUsage *message) {
    Model *model = find_model(peer, message->model, NULL, 0);
    Wire__Usage usage = WIRE__USAGE__INIT;

    if (!model)
        return peer_refuse(peer, -ENOENT);

    uint32_t n = model_record(model)->state->n_experts;
    uint8_t *bytes = calloc(n, 2);
    usage.profile = model_state_profile(model_record(model)->state);
    int r = bytes && usage.profile ? 0 : fail_no_memory();
    if (r == 0) {
        usage.failed_reads = model_record(model)->failed_reads;
        usage.residence = (ProtobufCBinaryData){n, bytes};
        usage.heat = (ProtobufCBinaryData){n, bytes + n};
        for (uint32_t expert = 0; expert < n; expert++) {
            float chance = model_chance(model, expert, peer->server->cache.store.now);

            usage.residence.data[expert] = residence_of(model, expert);
            usage.heat.data[expert] = (uint8_t)(MIN(chance, 1) * UINT8_MAX);
        }
        r = peer_answer(peer, TO_CLIENT(USAGE, usage, &usage));
    }
    free(usage.profile);
    free(bytes);
    return r;
}

static void subscribe(Peer *peer) {
    if (!peer->subscribed)
        TAILQ_INSERT_TAIL(&peer->server->subscribers, peer, in_subscribers);
    peer->subscribed = true;
    peer->sees_everyone = is_admin(peer);
}

int admin_dispatch(Peer *peer, const Wire__ToDaemon *message) {
    Wire__Done done = WIRE__DONE__INIT;
    int r = 0;

    switch (message->body_case) {
    case WIRE__TO_DAEMON__BODY_PIN:
        r = on_pin(peer, message->pin, &done);
        break;
    case WIRE__TO_DAEMON__BODY_LOAD:
        r = on_load(peer, message->load, &done);
        break;
    case WIRE__TO_DAEMON__BODY_EVICT:
        r = on_evict(peer, message->evict, &done);
        break;
    case WIRE__TO_DAEMON__BODY_RESIZE:
        r = on_resize(peer, message->resize, &done);
        break;
    case WIRE__TO_DAEMON__BODY_PUT_PROFILE:
        r = on_put_profile(peer, message->put_profile, &done);
        break;
    case WIRE__TO_DAEMON__BODY_RELOAD:
        r = require_admin(peer, "reload the configuration");
        r = r < 0 ? r : server_reload(peer->server);
        break;
    case WIRE__TO_DAEMON__BODY_SUBSCRIBE:
        subscribe(peer);
        break;
    case WIRE__TO_DAEMON__BODY_GET_USAGE:
        return answer_usage(peer, message->get_usage);
    default:
        return fail(EOPNOTSUPP, "a message is of a kind that this daemon does not know");
    }
    return r < 0 ? peer_refuse(peer, r) : peer_answer(peer, TO_CLIENT(DONE, done, &done));
}

void admin_broadcast(const Handle *handle, const Step *step) {
    const Peer *source = handle->peer;
    Wire__Routed routed = WIRE__ROUTED__INIT;
    Peer *peer;

    routed.client = source->id;
    routed.pid = (uint32_t)source->credentials.pid;
    routed.model = handle_record(handle)->id;
    routed.group = step->group;
    routed.n_tokens = step->n_tokens;
    routed.n_experts = step->n_experts;
    routed.experts = (uint32_t *)step->experts;
    TAILQ_FOREACH (peer, &source->server->subscribers, in_subscribers)
        if (!peer->left_behind && (peer->sees_everyone || peer->credentials.uid == source->credentials.uid))
            peer->left_behind = peer_answer(peer, TO_CLIENT(ROUTED, routed, &routed)) < 0;
}
