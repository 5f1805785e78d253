#include "daemon/usage.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/privacy.h"

#define EXPERTS_PER_TURN 8192
/* Each expert takes two bytes here, and two counts of a byte at least. */
#define LEAST_BYTES_PER_EXPERT 4
/* The counts and the size are copied, and packed at up to seven bytes each. */
#define MOST_BYTES_PER_EXPERT 64

typedef struct {
    ModelRecord *model;
    ModelState *state;
    Charge memory;
    uint64_t failed_reads;
    bool is_private;
    char name[MAX_NAME_BYTES]; /* Files with one fingerprint share a profile, which has the first one's name.
                                */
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
    uint32_t n = task->model->layout->n_experts, end = MIN(n, task->next + EXPERTS_PER_TURN);

    for (; task->next < end; task->next++) {
        ExpertUsage usage = cache_model_usage(task->model->cached, task->next);

        task->bytes[task->next] = residence_of(&usage);
        task->bytes[n + task->next] = (uint8_t)(MIN(usage.chance, 1) * UINT8_MAX);
    }
    task->failed_reads = task->model->failed_reads;
    return end < n ? peer_defer(peer, NULL, gather) : peer_defer(peer, pack, send_packed);
}

int usage_answer(Peer *peer) {
    ModelRecord *model = models_find(&peer->daemon->models, peer->message->get_usage->model);
    Charge memory = {peer->user, RESOURCE_MEMORY};

    if (!model)
        return peer_refuse(peer, fail(ENOENT, "the daemon no longer has that model"));
    if (privacy_check(peer, model) < 0)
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
