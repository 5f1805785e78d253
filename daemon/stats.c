#include "daemon/stats.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "cache/background.h"
#include "cache/compaction.h"
#include "daemon/dispatch.h"
#include "daemon/model/pins.h"
#include "daemon/server.h"

static void add(Wire__Counters *sum, const Wire__Counters *increase) {
    sum->hits += increase->hits;
    sum->misses += increase->misses;
    sum->reads += increase->reads;
    sum->bytes_read += increase->bytes_read;
    sum->stall_ns += increase->stall_ns;
    sum->private_reads += increase->private_reads;
    sum->retries += increase->retries;
    sum->decode_ops += increase->decode_ops;
    sum->prefill_ops += increase->prefill_ops;
    sum->read_ns += increase->read_ns;
    sum->disk_ns += increase->disk_ns;
}

void stats_count(Peer *peer, Handle *handle, const Wire__Counters *increase) {
    add(&peer->server->counters, increase);
    add(&peer->counters, increase);
    if (handle)
        add(&handle_record(handle)->counters, increase);
}

void stats_time_read(void *userdata, ReadOwner owner, uint64_t read_ns, uint64_t disk_ns, bool failed) {
    Wire__Counters increase = {.read_ns = read_ns, .disk_ns = disk_ns};
    Server *server = userdata;
    const Model *model;
    Peer *peer;

    add(&server->counters, &increase);
    TAILQ_FOREACH (peer, &server->peers, link)
        if (peer->id == owner.peer)
            add(&peer->counters, &increase);
    TAILQ_FOREACH (model, &server->cache.store.models, link)
        if (model_record(model)->id == owner.model) {
            add(&model_record(model)->counters, &increase);
            model_record(model)->failed_reads += failed;
        }
}

typedef struct {
    Wire__ClientStats message;
    char *models[MAX_MODELS_PER_CLIENT];
} ClientEntry;

static Wire__ClientStats *describe_client(ClientEntry *entry, Peer *peer) {
    Wire__ClientStats *client = &entry->message;

    wire__client_stats__init(client);
    client->id = peer->id;
    client->pid = (uint32_t)peer->credentials.pid;
    client->uid = peer->credentials.uid;
    client->program = peer->program;
    client->counters = &peer->counters;
    client->models = entry->models;
    for (size_t i = 0; i < MAX_MODELS_PER_CLIENT; i++)
        if (peer->handles[i])
            client->models[client->n_models++] = handle_record(peer->handles[i])->name;
    return client;
}

static Wire__ModelStats *describe_model(Wire__ModelStats *entry, const Model *model) {
    ModelRecord *record = model->userdata;

    wire__model_stats__init(entry);
    entry->name = record->name;
    entry->groups = (uint32_t)model->n_groups;
    entry->slices = model->n_slices;
    entry->expert_bytes = model->bytes;
    entry->resident_bytes = model->resident_bytes;
    entry->clients = (uint32_t)record->n_handles;
    entry->counters = &record->counters;
    entry->id = record->id;
    entry->pinned_bytes = pins_resident_bytes(model);
    entry->pending_bytes = background_pending_bytes(model);
    entry->fingerprint = record->state->fingerprint;
    entry->failed_reads = record->failed_reads;
    entry->saving = record->state->saving;
    entry->save_error = record->state->save_error;
    return entry;
}

static void describe_daemon(Wire__Stats *stats, Server *server) {
    stats->pid = (uint32_t)getpid();
    stats->uptime_ns = now_ns() - server->started_at;
    stats->arena_bytes = server->cache.budget;
    stats->ceiling_bytes = server->arena.memory.size;
    stats->pin_limit_bytes = compaction_pin_limit(&server->cache, server->cache.budget);
    stats->has_io_uring = server->reader.ring_source != NULL;
    stats->resizing = schedule_is_shrinking(server);
    stats->state_dir = server->settings.state_directory;
    stats->committed_bytes = arena_real_size(&server->arena);
    stats->resident_bytes = server->cache.store.resident_bytes;
    stats->evictions = server->cache.store.evictions;
    stats->revocations = server->revocations;
    stats->uring_reads = server->reader.uring_reads;
    stats->pool_reads = server->reader.pool_reads;
    stats->buffered_reads = server->reader.buffered_reads;
    stats->failed_reads = server->reader.failed_reads;
    stats->counters = &server->counters;
}

int stats_answer(Peer *asker) {
    Server *server = asker->server;
    Wire__Stats stats = WIRE__STATS__INIT;
    size_t n_peers = 1, n_models = 1; /* a spare each, since calloc(0) may return NULL */
    Model *model;
    Peer *peer;
    int r;

    TAILQ_FOREACH (peer, &server->peers, link)
        n_peers++;
    TAILQ_FOREACH (model, &server->cache.store.models, link)
        n_models++;

    ClientEntry *clients = calloc(n_peers, sizeof(*clients));
    Wire__ModelStats *models = calloc(n_models, sizeof(*models));
    stats.clients = calloc(n_peers, sizeof(Wire__ClientStats *));
    stats.models = calloc(n_models, sizeof(Wire__ModelStats *));
    if (clients && models && stats.clients && stats.models) {
        describe_daemon(&stats, server);
        TAILQ_FOREACH (peer, &server->peers, link)
            if (peer->greeted && !peer->observer) {
                stats.clients[stats.n_clients] = describe_client(&clients[stats.n_clients], peer);
                stats.n_clients++;
            }
        TAILQ_FOREACH (model, &server->cache.store.models, link) {
            stats.models[stats.n_models] = describe_model(&models[stats.n_models], model);
            stats.pinned_bytes += stats.models[stats.n_models++]->pinned_bytes;
        }
        r = peer_answer(asker, TO_CLIENT(STATS, stats, &stats));
    } else {
        r = fail_no_memory();
    }
    free(stats.models);
    free(stats.clients);
    free(models);
    free(clients);
    return r;
}
