#include <stdlib.h>
#include <string.h>

#include "cache/background.h"
#include "cache/models.h"
#include "cache/pages.h"
#include "cache/prefetch.h"
#include "cache/queues.h"

static void client_free(CacheClient *client) {
    for (size_t i = 0; i < client->n_owners; i++)
        queues_detach(client->model->cache, &client->owners[i]);
    free(client->request.experts);
    free(client->request.released);
    free(client->request.window);
    free(client->prefetch.items);
    free(client->owner_of_file);
    free(client->owners);
    free(client);
}

/* NULL when out of memory. */
static ReadOwner *owner_for(CacheClient *client, const ReadLimits *device) {
    ReadOwner *owner = client->owners;

    for (; owner < client->owners + client->n_owners; owner++)
        if (owner->queue->limits == device)
            return owner;
    owner->client = client;
    if (!queues_attach(client->model->cache, owner, device))
        return NULL;
    client->n_owners++;
    return owner;
}

CacheClient *cache_client_new(Model *model, const ReadLimits *const *devices, void *userdata) {
    size_t n_files = model->layout->n_files;
    CacheClient *client = malloc(sizeof(*client));

    if (!client)
        return NULL;
    *client = (CacheClient){
        .model = model,
        .userdata = userdata,
        .policy = policy_new(model->layout),
        .owners = calloc(n_files, sizeof(ReadOwner)),
        .owner_of_file = calloc(n_files, sizeof(ReadOwner *)),
    };

    bool made = client->policy && client->owners && client->owner_of_file;
    for (size_t i = 0; made && i < n_files; i++)
        made = !devices[i] || (client->owner_of_file[i] = owner_for(client, devices[i]));
    if (!made) {
        free(client->policy);
        client_free(client);
        return NULL;
    }
    if (TAILQ_EMPTY(&model->clients)) {
        memset(model->parts_in_use, 0, model->layout->n_groups * sizeof(uint16_t));
        model->bytes_in_use = 0;
    }
    model->cache->pages.is_unused = false;
    TAILQ_INSERT_TAIL(&model->clients, client, in_model);
    LIST_INSERT_HEAD(&model->by_age, client, in_age);
    /* Pins that could not be read before may be readable through this client's descriptors. */
    model->pins_lost = model->cache->pins_changed = true;
    return client;
}

void cache_client_free(CacheClient *client) {
    Model *model = client->model;

    cache_request_end(client);
    prefetch_end(client, NULL);
    LIST_REMOVE(client, in_age);
    TAILQ_REMOVE(&model->clients, client, in_model);
    if (TAILQ_EMPTY(&model->clients))
        cache_model_cancel_loads(model);
    model_absorb(model, client->policy);
    client_free(client);
    pages_trim_if_unused(model->cache);
}

/* An engine may ask for the parts one by one, and any of them may live on a GPU instead. */
static bool note_decision(CacheClient *client, const Step *step) {
    uint32_t parts = 0;

    for (size_t i = 0; i < step->n_parts; i++)
        parts |= 1U << step->parts[i];

    bool continues =
        client->decided_parts && step->group == client->decided_group && !(parts & client->decided_parts);
    client->decided_group = step->group;
    client->decided_parts = continues ? client->decided_parts | parts : parts;
    return !continues;
}

bool cache_client_observe(CacheClient *client, const Step *step) {
    Model *model = client->model;

    background_note_use(model, step);
    if (step->group == client->prefetch.group)
        prefetch_end(client, step);
    if (!note_decision(client, step))
        return false;
    model->cache->price_round++;
    model->cache->tokens += 1.0 / (double)model->layout->n_groups;
    prefetches_expire(model->cache);
    policy_observe(client->policy, step, model->cache->tokens);
    TAILQ_REMOVE(&model->clients, client, in_model);
    TAILQ_INSERT_HEAD(&model->clients, client, in_model);
    return true;
}

uint32_t cache_client_misses(const CacheClient *client, const Step *step, size_t index) {
    const Model *model = client->model;
    uint32_t expert = model->layout->groups[step->group].first_expert + step->experts[index], misses = 0;
    unsigned present = model->resident_parts[expert] | model->layout->experts[expert].parts_in_memory;

    for (size_t i = 0; i < step->n_parts && !model->is_mapped; i++)
        misses += !(present >> step->parts[i] & 1);
    return misses;
}
