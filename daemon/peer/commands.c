#include "daemon/peer/commands.h"

#include <errno.h>
#include <stdlib.h>

#include "base/bitmap.h"
#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"
#include "daemon/core/daemon.h"
#include "daemon/model/loading.h"
#include "daemon/model/model_state.h"
#include "daemon/model/pins.h"
#include "daemon/peer/admission.h"
#include "daemon/peer/subscribers.h"

/* Evicting a slice takes about as long as passing over this many experts. */
#define EVICTION_EFFORT 16
#define EFFORT_PER_TURN 32768

#define USAGES_PER_TURN 8192
/* Each expert takes two bytes here, and two counts of a byte at least. */
#define LEAST_BYTES_PER_EXPERT 4
/* The counts and the size are copied, and packed at up to seven bytes each. */
#define MOST_BYTES_PER_EXPERT 64

/* A message about one model, in progress. */
typedef struct {
    ModelRecord *model;
    const uint32_t *experts; /* as the message lists them */
    size_t n_experts;
    uint64_t *listed; /* the same, as a bitmap */
    size_t next;
    Loading *loading;
    Wire__Done done;
} ModelCommand;

static int conclude(Peer *peer, int result, Wire__Done *done) {
    return result < 0 ? peer_refuse(peer, result) : peer_answer(peer, TO_CLIENT(DONE, done, done));
}

static int command_end(Peer *peer, int result) {
    ModelCommand *command = peer->task.data;

    if (command->loading)
        loading_end(command->loading, true, &command->done);

    int r = conclude(peer, result, &command->done);
    if (command->model)
        model_end_task(command->model);
    free(command->listed);
    free(command);
    return r;
}

/* Makes the command the peer's task's data. */
static int command_begin(Peer *peer, ModelRecord *model, const uint32_t *experts, size_t n_experts) {
    if (!model)
        return fail(EINVAL, "the daemon no longer has that model");
    /* These messages change a model and show nothing of it. Anyone may evict, as anyone's reads do. */
    if (!peer_is_admin(peer) && peer->message->body_case != WIRE__TO_DAEMON__BODY_EVICT &&
        admission_check_model(peer, model) < 0)
        return -EACCES;

    ModelCommand *command = peer->task.data = malloc(sizeof(*command));
    if (!command)
        return fail_no_memory();
    *command = (ModelCommand){model_begin_task(model), experts, n_experts, .done = WIRE__DONE__INIT};
    return 0;
}

static int check_experts(Peer *peer) {
    ModelCommand *command = peer->task.data;
    uint32_t n_all = command->model->layout->n_experts;

    command->listed = calloc(bitmap_words(n_all), sizeof(uint64_t));
    if (!command->listed)
        return fail_no_memory();
    for (size_t i = 0; i < command->n_experts; i++) {
        if (command->experts[i] >= n_all || bitmap_has(command->listed, command->experts[i]))
            return fail(EINVAL, "experts must be distinct and below %u", n_all);
        bitmap_add(command->listed, command->experts[i]);
    }
    return 0;
}

static int check_pins(Peer *peer) {
    ModelCommand *command = peer->task.data;
    const Layout *layout = command->model->layout;
    bool removes = peer->message->pin->remove;
    int r = check_experts(peer);

    if (r == 0 && removes && !command->n_experts)
        memset(command->listed, UINT8_MAX, bitmap_words(layout->n_experts) * sizeof(uint64_t));
    for (; r == 0 && !removes && command->done.experts < command->n_experts; command->done.experts++)
        command->done.bytes += layout->experts[command->experts[command->done.experts]].bytes;
    return r;
}

static int change_pins(Peer *peer, int result) {
    ModelCommand *command = peer->task.data;
    const Wire__Pin *message = peer->message->pin;

    if (result == 0 && message->remove)
        result =
            pins_remove(command->model, peer->user, peer_is_admin(peer), command->listed, &command->done);
    else if (result == 0)
        result = pins_add(command->model, peer->user, command->listed, message->replace, message->path);
    return command_end(peer, result);
}

static int on_pin(Peer *peer, const Wire__Pin *message) {
    Wire__Done done = WIRE__DONE__INIT;

    if (strlen(message->path) >= PATH_MAX)
        return peer_refuse(peer, fail(ENAMETOOLONG, "the model's path is too long"));
    if (message->remove && !message->model)
        return conclude(peer, pins_remove_absent(peer->user, peer_is_admin(peer), message->path, &done),
                        &done);

    int r = command_begin(peer, models_find(&peer->daemon->models, message->model), message->experts,
                          message->n_experts);
    return r < 0 ? peer_refuse(peer, r) : peer_defer(peer, check_pins, change_pins);
}

static int plan_load(Peer *peer) {
    ModelCommand *command = peer->task.data;
    int r = check_experts(peer);

    return r < 0 ? r : loading_plan_list(command->loading, command->experts, command->n_experts);
}

static int plan_profile(Peer *peer) {
    ModelCommand *command = peer->task.data;
    const Wire__Profile *profile = peer->message->put_profile->profile;
    int r = profile ? profile_replace(command->loading->state->profile, profile)
                    : fail(EINVAL, "the profile is missing");

    return r < 0 ? r : loading_plan_profile(command->loading);
}

static int save_profile(Peer *peer, int result) {
    ModelState *state = ((ModelCommand *)peer->task.data)->loading->state;

    if (result == 0) {
        state->changed[STATE_PROFILE] = true;
        model_state_save(state);
    }
    return command_end(peer, result);
}

/* It serves Load and PutProfile, which both end in a plan. */
static int on_load(Peer *peer, uint64_t model, const Wire__Load *list) {
    int r = command_begin(peer, models_find(&peer->daemon->models, model), list ? list->experts : NULL,
                          list ? list->n_experts : 0);

    if (r < 0)
        return peer_refuse(peer, r);

    ModelCommand *command = peer->task.data;
    command->loading = loading_begin(command->model);
    if (!command->loading)
        return command_end(peer, fail_no_memory());
    return list ? peer_defer(peer, plan_load, command_end) : peer_defer(peer, plan_profile, save_profile);
}

/* Models go in the order of their ids, since the list may change between turns. NULL after the last. */
static ModelRecord *model_after(const Models *models, uint64_t id) {
    ModelRecord *model, *next = NULL;

    TAILQ_FOREACH (model, &models->list, link)
        if (model->id > id && (!next || model->id < next->id))
            next = model;
    return next;
}

static int evict_some(Peer *peer, int result) {
    ModelCommand *command = peer->task.data;
    ModelRecord *model = command->model;
    size_t n = command->n_experts ? command->n_experts : model->layout->n_experts;

    if (result < 0)
        return command_end(peer, result);
    if (!command->next)
        cache_model_cancel_loads(model->cached);
    for (size_t effort = 0; command->next < n && effort < EFFORT_PER_TURN; command->next++, effort++) {
        uint32_t expert = command->n_experts ? command->experts[command->next] : (uint32_t)command->next;
        uint64_t bytes = cache_model_evict(model->cached, expert);

        command->done.experts += bytes > 0;
        command->done.bytes += bytes;
        effort += bytes ? EVICTION_EFFORT * layout_group_of(model->layout, expert)->n_parts : 0;
    }
    if (command->next < n)
        return peer_defer(peer, NULL, evict_some);

    ModelRecord *next = peer->message->evict->model ? NULL : model_after(model->models, model->id);
    command->model = next ? model_begin_task(next) : NULL;
    command->next = 0;
    model_end_task(model);
    if (next)
        return peer_defer(peer, NULL, evict_some);
    cache_trim(peer->daemon->cache);
    return command_end(peer, 0);
}

static int on_evict(Peer *peer, const Wire__Evict *message) {
    const Models *models = &peer->daemon->models;
    bool everything = !message->model && !message->n_experts;

    if (everything && TAILQ_EMPTY(&models->list))
        return conclude(peer, 0, &(Wire__Done)WIRE__DONE__INIT);

    int r = command_begin(peer, everything ? model_after(models, 0) : models_find(models, message->model),
                          message->experts, message->n_experts);
    return r < 0 ? peer_refuse(peer, r) : peer_defer(peer, check_experts, evict_some);
}

static int require_admin(const Peer *peer, const char *action) {
    return peer_is_admin(peer)
               ? 0
               : fail(EPERM, "only root, the daemon's owner or its AdminGroup may %s", action);
}

static int on_resize(Peer *peer, const Wire__Resize *message) {
    Wire__Done done = WIRE__DONE__INIT;
    int r = require_admin(peer, "resize the arena");

    if (r == 0)
        r = daemon_resize(peer->daemon,
                          message->auto_size ? ARENA_AUTO : MIN(message->arena_bytes, ARENA_AUTO - 1),
                          peer->daemon->arena_least);
    daemon_tell_status(peer->daemon);
    done.bytes = cache_stats(peer->daemon->cache).limit;
    return conclude(peer, r, &done);
}

/* Those who await a stop hear of it before they are dropped, so they do not start another daemon. */
static int on_stop(Peer *peer) {
    Wire__Done done = WIRE__DONE__INIT;
    int r = peer->daemon->origin->is_automatic ? require_admin(peer, "stop the daemon")
                                               : fail(EPERM, "this daemon was not started by expertctl");
    Peer *other;

    if (r < 0)
        return peer_refuse(peer, r);
    log_line(LOG_INFO, "stopping, as process %d asked", (int)peer->credentials.pid);
    peer->daemon->stopping = true;
    TAILQ_FOREACH (other, &peer->daemon->peers, link)
        if (other->awaits_stop && conclude(other, 0, &done) == 0)
            channel_flush(&other->channel);
    return conclude(peer, 0, &done);
}

static int read_settings(Peer *peer) {
    return daemon_read_settings(peer->daemon, peer->task.data);
}

static int adopt_settings(Peer *peer, int result) {
    int r = daemon_adopt_settings(peer->daemon, result, peer->task.data);

    free(peer->task.data);
    return conclude(peer, r, &(Wire__Done)WIRE__DONE__INIT);
}

static int on_reload(Peer *peer) {
    int r = require_admin(peer, "reload the configuration");

    if (r == 0 && !(peer->task.data = malloc(sizeof(Settings))))
        r = fail_no_memory();
    return r < 0 ? peer_refuse(peer, r) : peer_defer(peer, read_settings, adopt_settings);
}

typedef struct {
    ModelRecord *model;
    ModelState *state;
    Charge memory;
    uint64_t failed_reads;
    bool is_private;
    char name[MAX_NAME_BYTES]; /* A profile that several files share has the first one's name. */
    uint32_t next;
    Channel packed;
    uint8_t bytes[]; /* every expert's residence, and then every expert's heat */
} UsageTask;

static uint8_t residence_of(const ExpertUsage *usage) {
    if (usage->n_resident < usage->n_parts)
        return usage->n_resident ? RESIDENCE_IN_PART : RESIDENCE_ABSENT;
    return usage->pinned ? RESIDENCE_PINNED : RESIDENCE_RESIDENT;
}

static int pack(Peer *peer) {
    UsageTask *task = peer->task.data;
    size_t n = task->model->layout->n_experts;
    Wire__Usage usage = WIRE__USAGE__INIT;

    usage.profile = profile_describe(task->state->profile);
    if (usage.profile)
        usage.profile->name = task->name;
    usage.failed_reads = task->failed_reads;
    usage.is_private = task->is_private;
    usage.residence = (ProtobufCBinaryData){n, task->bytes};
    usage.heat = (ProtobufCBinaryData){n, task->bytes + n};
    usage.n_sizes = peer->message->get_usage->with_sizes ? n : 0;
    usage.sizes = calloc(usage.n_sizes + 1, sizeof(uint64_t));
    for (size_t e = 0; usage.sizes && e < usage.n_sizes; e++)
        usage.sizes[e] = task->model->layout->experts[e].bytes;

    int r = usage.profile && usage.sizes
                ? channel_queue(&task->packed, &TO_CLIENT(USAGE, usage, &usage)->base)
                : fail_no_memory();
    free(usage.profile);
    free(usage.sizes);
    return r;
}

static int send_packed(Peer *peer, int result) {
    UsageTask *task = peer->task.data;
    int r = result < 0 ? peer_refuse(peer, result) : peer_answer_packed(peer, &task->packed);

    channel_deinit(&task->packed);
    charge_force(&task->memory, 0);
    model_state_unref(task->state);
    model_end_task(task->model);
    workers_free(task);
    return r;
}

static int gather(Peer *peer, int result) {
    UsageTask *task = peer->task.data;
    uint32_t n = task->model->layout->n_experts, end = MIN(n, task->next + USAGES_PER_TURN);

    for (; task->next < end; task->next++) {
        ExpertUsage usage = cache_model_usage(task->model->cached, task->next);

        task->bytes[task->next] = residence_of(&usage);
        task->bytes[n + task->next] = (uint8_t)(MIN(usage.chance, 1) * UINT8_MAX);
    }
    task->failed_reads = task->model->failed_reads;
    return end < n ? peer_defer(peer, NULL, gather) : peer_defer(peer, pack, send_packed);
}

static int on_get_usage(Peer *peer) {
    ModelRecord *model = models_find(&peer->daemon->models, peer->message->get_usage->model);
    Charge memory = {peer->user, RESOURCE_MEMORY};

    if (!model)
        return peer_refuse(peer, fail(ENOENT, "the daemon no longer has that model"));
    if (admission_check_model(peer, model) < 0)
        return peer_refuse(peer, -EACCES);

    size_t n = model->layout->n_experts;
    int r = n * LEAST_BYTES_PER_EXPERT > MAX_MESSAGE_BYTES
                ? fail(EMSGSIZE, "%s has too many experts for one message", model->name)
                : charge_set(&memory, n * MOST_BYTES_PER_EXPERT);
    UsageTask *task = peer->task.data = r < 0 ? NULL : malloc(sizeof(*task) + 2 * n);
    if (!task) {
        charge_force(&memory, 0);
        return peer_refuse(peer, r < 0 ? r : fail_no_memory());
    }
    *task = (UsageTask){model_begin_task(model), model_state_ref(model->state), memory};
    task->is_private = !model->readers.everyone;
    memcpy(task->name, model->name, sizeof(task->name));
    channel_init(&task->packed, -1);
    return gather(peer, 0);
}

int commands_dispatch(Peer *peer) {
    const Wire__ToDaemon *message = peer->message;

    switch (message->body_case) {
    case WIRE__TO_DAEMON__BODY_PIN:
        return on_pin(peer, message->pin);
    case WIRE__TO_DAEMON__BODY_LOAD:
        return on_load(peer, message->load->model, message->load);
    case WIRE__TO_DAEMON__BODY_PUT_PROFILE:
        return on_load(peer, message->put_profile->model, NULL);
    case WIRE__TO_DAEMON__BODY_EVICT:
        return on_evict(peer, message->evict);
    case WIRE__TO_DAEMON__BODY_RESIZE:
        return on_resize(peer, message->resize);
    case WIRE__TO_DAEMON__BODY_RELOAD:
        return on_reload(peer);
    case WIRE__TO_DAEMON__BODY_SUBSCRIBE:
        return conclude(peer, subscribers_add(peer), &(Wire__Done)WIRE__DONE__INIT);
    case WIRE__TO_DAEMON__BODY_STOP:
        return on_stop(peer);
    case WIRE__TO_DAEMON__BODY_AWAIT_STOP:
        peer->awaits_stop = true;
        return 0;
    case WIRE__TO_DAEMON__BODY_GET_USAGE:
        return on_get_usage(peer);
    default:
        return fail(EOPNOTSUPP, "a message is of a kind that this daemon does not know");
    }
}
