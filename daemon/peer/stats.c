#include "daemon/peer/stats.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "daemon/core/daemon.h"
#include "daemon/io/mirror.h"
#include "daemon/peer/admission.h"

/* These keep the answer within one message. */
#define MOST_ABSENT_PINS 256
#define MOST_MIRRORS 400

/* A client's recent speed covers one or two periods of this much work: steady to read, yet soon current. */
#define PACE_PERIOD (5 * SECOND)

/* Every field of Counters is a uint64. */
static void add(Wire__Counters *sum, const Wire__Counters *increase) {
    for (size_t at = offsetof(Wire__Counters, hits); at < sizeof(*sum); at += sizeof(uint64_t))
        *(uint64_t *)((char *)sum + at) += *(const uint64_t *)((const char *)increase + at);
}

void stats_count(Daemon *daemon, Peer *peer, const Handle *handle, const Wire__Counters *increase) {
    add(&daemon->counters, increase);
    if (peer)
        add(&peer->counters, increase);
    if (handle && handle->model)
        add(&handle->model->counters, increase);
}

static void note_pace(Peer *peer, Phase phase, const Wire__Pace *increase) {
    Wire__Pace *newer = &peer->lately[phase].newer, *all = &peer->lately[phase].all;

    if (increase->tokens && newer->time_ns >= PACE_PERIOD && newer->tokens >= PACE_LEAST_TOKENS) {
        *all = *newer;
        *newer = (Wire__Pace){0};
    }
    pace_add(newer, increase);
    pace_add(all, increase);
}

/* The time since the last Report may include a long rest, so no more counts than the batches took. */
static uint64_t take_processor_time(Daemon *daemon, uint64_t most) {
    uint64_t before = daemon->processor_ns;

    daemon->processor_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    return MIN(daemon->processor_ns - before, most);
}

void stats_take_report(Peer *peer, const Wire__Report *report) {
    static const Wire__Pace none;
    const Wire__Pace *generation = report->generation ? report->generation : &none;
    const Wire__Pace *prompt = report->prompt ? report->prompt : &none;
    bool has_read = peer->counters.bytes_read != peer->read_at_report;
    uint64_t reading_ns = has_read ? generation->time_ns + prompt->time_ns : 0;

    peer->read_at_report = peer->counters.bytes_read;
    peer->n_reports++;
    peer->n_threads = report->threads;
    peer->most_threads = report->most_threads;
    note_pace(peer, PHASE_GENERATION, generation);
    note_pace(peer, PHASE_PROMPT, prompt);
    stats_count(peer->daemon, peer, peer->latest,
                &(Wire__Counters){
                    .stall_ns = report->stall_ns,
                    .private_reads = report->private_reads,
                    .retries = report->retries,
                    .decode_ops = report->decode_ops,
                    .prefill_ops = report->prefill_ops,
                    .bytes_uploaded = report->bytes_uploaded,
                    .generated_tokens = generation->tokens,
                    .generation_ns = generation->time_ns,
                    .prompt_tokens = prompt->tokens,
                    .prompt_ns = prompt->time_ns,
                    .serving_ns = take_processor_time(peer->daemon, reading_ns),
                });
}

/* One repeated field of the answer. Its entries point into the daemon's own objects. */
typedef struct {
    void **entries;
    size_t n, capacity;
    bool lacks_memory;
} StatsList;

/* A new entry of `size` bytes, which starts with a message of that type. NULL when out of memory. */
static void *append(StatsList *list, const ProtobufCMessageDescriptor *type, size_t size) {
    void *entry = RESERVE(list->entries, list->capacity, list->n + 1) ? malloc(size) : NULL;

    if (entry)
        protobuf_c_message_init(type, list->entries[list->n++] = entry);
    list->lacks_memory |= !entry;
    return entry;
}

static Wire__Pace *describe_pace(Peer *peer, Phase phase) {
    Wire__Pace *all = &peer->lately[phase].all;

    all->base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__pace__descriptor);
    return all;
}

/* A folder that is closed hides the names in it too. */
static char *name_for(const Peer *asker, ModelRecord *model) {
    return admission_may_read(asker, model) ? model->name : "(private)";
}

static void describe_client(StatsList *list, Peer *peer, const Peer *asker) {
    Wire__ClientStats *client = append(list, &wire__client_stats__descriptor,
                                       sizeof(*client) + MAX_MODELS_PER_CLIENT * sizeof(char *));

    if (!client)
        return;
    client->id = peer->id;
    client->pid = (uint32_t)peer->credentials.pid;
    client->uid = peer->credentials.uid;
    client->program = peer->program;
    client->counters = &peer->counters;
    client->generation = describe_pace(peer, PHASE_GENERATION);
    client->prompt = describe_pace(peer, PHASE_PROMPT);
    client->threads = peer->n_threads;
    client->most_threads = peer->most_threads;
    client->model = peer->latest ? peer->latest->model->id : 0;
    client->models = (char **)(client + 1);
    for (size_t i = 0; i < MAX_MODELS_PER_CLIENT; i++)
        if (peer->handles[i])
            client->models[client->n_models++] = name_for(asker, peer->handles[i]->model);
}

/* Returns the model's pinned bytes. */
static uint64_t describe_model(StatsList *list, ModelRecord *model, const Peer *asker, bool admin) {
    Wire__ModelStats *entry = append(list, &wire__model_stats__descriptor, sizeof(*entry));
    CacheModelStats cached = cache_model_stats(model->cached);

    if (!entry)
        return 0;
    entry->name = name_for(asker, model);
    entry->groups = (uint32_t)model->layout->n_groups;
    entry->slices = model->layout->n_slices;
    entry->expert_bytes = model->layout->bytes;
    entry->resident_bytes = cached.resident_bytes;
    entry->mapped = cached.is_mapped;
    entry->clients = (uint32_t)model->n_handles;
    entry->counters = &model->counters;
    entry->id = model->id;
    entry->pinned_bytes = cached.pinned_bytes;
    entry->pending_bytes = cached.pending_bytes;
    entry->failed_reads = model->failed_reads;
    entry->saving = model->state->saving;
    if (!admission_may_read(asker, model))
        return cached.pinned_bytes;
    entry->fingerprint = model->state->fingerprint.text;
    entry->save_error = model->state->save_error;
    if (model->location.path && (admin || model->opener == asker->user->uid))
        entry->path = model->location.path;
    return cached.pinned_bytes;
}

/* They hold paths, so only their owner and administrators see them. */
static void describe_absent_pins(StatsList *list, ModelState *state, const User *asker, bool admin) {
    const PinSet *set;

    LIST_FOREACH (set, &state->pin_sets, link) {
        bool shown = !set->model && (admin || set->charge.user == asker) && list->n < MOST_ABSENT_PINS;
        Wire__AbsentPins *entry = shown ? append(list, &wire__absent_pins__descriptor, sizeof(*entry)) : NULL;

        if (!entry)
            continue;
        entry->name = state->name;
        entry->fingerprint = state->fingerprint.text;
        entry->path = set->path;
        entry->uid = set->charge.user->uid;
        entry->experts = set->n_experts;
    }
}

static void describe_device(StatsList *list, const Device *device) {
    enum { NAME_SIZE = 24 };
    uint64_t now = now_ns();
    Wire__DeviceStats *entry = append(list, &wire__device_stats__descriptor, sizeof(*entry) + NAME_SIZE);

    if (!entry)
        return;
    entry->name = (char *)(entry + 1);
    snprintf(entry->name, NAME_SIZE, "%u:%u", major(device->number), minor(device->number));
    entry->bytes_read = device->meter.bytes_read;
    entry->bandwidth = meter_bandwidth(&device->meter);
    entry->window_bytes = device->meter.own_window;
    entry->in_flight_bytes = device->meter.in_flight;
    entry->busy_ns = meter_busy_time(&device->meter, now);
    entry->age_ns = now - device->opened_at;
}

static void describe_mirror(StatsList *list, const Mirror *mirror, const User *asker, bool admin) {
    const Handle *handle = mirror->owner;
    bool shown = handle && handle->peer && (admin || handle->peer->user == asker) && list->n < MOST_MIRRORS;
    Wire__MirrorStats *entry = shown ? append(list, &wire__mirror_stats__descriptor, sizeof(*entry)) : NULL;

    if (!entry)
        return;
    entry->path = mirror->path;
    entry->model = handle->model->id;
    entry->client = handle->peer->id;
    entry->bytes = mirror->original->facts.size;
    entry->compared_bytes = mirror_equal_bytes(mirror);
    entry->bytes_read = mirror->bytes_served;
    if (mirror->is_dropped)
        entry->problem = mirror->problem ? mirror->problem : "out of memory";
}

static void describe_daemon(Wire__Stats *stats, Daemon *daemon) {
    CacheStats cache = cache_stats(daemon->cache);

    stats->pid = (uint32_t)getpid();
    stats->uptime_ns = now_ns() - daemon->started_at;
    stats->arena_bytes = cache.size;
    stats->ceiling_bytes = daemon->arena.memory.size;
    stats->pin_limit_bytes = cache_pin_limit(daemon->cache, cache.limit);
    stats->has_io_uring = devices_have_io_uring();
    stats->resizing =
        cache.committed > cache.size || daemon->arena.n_releases || daemon->arena.committed > cache.size;
    stats->target_bytes = cache.limit;
    stats->min_bytes = MIN(daemon->arena_least, cache.limit);
    stats->auto_size = daemon->arena_limit == ARENA_AUTO;
    stats->pins_give_way = cache.pins_give_way;
    stats->state_dir = daemon->settings.state_directory;
    stats->committed_bytes = arena_measure_committed(&daemon->arena);
    stats->resident_bytes = cache.resident_bytes;
    stats->evictions = cache.evictions;
    stats->compacted_bytes = cache.compacted_bytes;
    stats->revocations = daemon->revocations;
    stats->uring_reads = daemon->reads.uring;
    stats->pool_reads = daemon->reads.pool;
    stats->buffered_reads = daemon->reads.buffered;
    stats->failed_reads = daemon->reads.failed;
    stats->longest_turn_ns = daemon->longest_turn_ns;
    stats->counters = &daemon->counters;
}

int stats_answer(Peer *asker) {
    enum { CLIENTS, MODELS, ABSENT_PINS, DEVICES, MIRRORS, N_LISTS };
    Daemon *daemon = asker->daemon;
    Wire__Stats stats = WIRE__STATS__INIT;
    bool admin = peer_is_admin(asker), lacks_memory = false;
    MemoryReport reason = daemon_size_reason(daemon);
    StatsList lists[N_LISTS] = {0};
    const Device *device;
    const Mirror *mirror;
    ModelRecord *model;
    ModelState *state;
    Peer *peer;

    describe_daemon(&stats, daemon);
    stats.limited_by = reason.limited_by;
    TAILQ_FOREACH (peer, &daemon->peers, link)
        if (peer->greeted && !peer->observer)
            describe_client(&lists[CLIENTS], peer, asker);
    TAILQ_FOREACH (model, &daemon->models.list, link)
        stats.pinned_bytes += describe_model(&lists[MODELS], model, asker, admin);
    LIST_FOREACH (state, model_states(), link)
        describe_absent_pins(&lists[ABSENT_PINS], state, asker->user, admin);
    LIST_FOREACH (device, devices_in_use(), link)
        describe_device(&lists[DEVICES], device);
    TAILQ_FOREACH (mirror, mirrors_in_use(), link)
        describe_mirror(&lists[MIRRORS], mirror, asker->user, admin);

    stats.clients = (Wire__ClientStats **)lists[CLIENTS].entries;
    stats.n_clients = lists[CLIENTS].n;
    stats.models = (Wire__ModelStats **)lists[MODELS].entries;
    stats.n_models = lists[MODELS].n;
    stats.absent_pins = (Wire__AbsentPins **)lists[ABSENT_PINS].entries;
    stats.n_absent_pins = lists[ABSENT_PINS].n;
    stats.devices = (Wire__DeviceStats **)lists[DEVICES].entries;
    stats.n_devices = lists[DEVICES].n;
    stats.mirrors = (Wire__MirrorStats **)lists[MIRRORS].entries;
    stats.n_mirrors = lists[MIRRORS].n;
    for (size_t i = 0; i < N_LISTS; i++)
        lacks_memory |= lists[i].lacks_memory;

    int r = lacks_memory ? fail_no_memory() : peer_answer(asker, TO_CLIENT(STATS, stats, &stats));
    for (StatsList *list = lists; list < lists + N_LISTS; list++) {
        while (list->n)
            free(list->entries[--list->n]);
        free(list->entries);
    }
    return r;
}
