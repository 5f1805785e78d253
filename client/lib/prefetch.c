/* Tells the daemon what a client expects to need next. */
#include <errno.h>

#include "base/error.h"
#include "client/lib/client.h"
#include "proto/directory.h"

int expertd_is_resident(const expertd_model *model, uint32_t group, uint32_t part, uint32_t expert) {
    const expertd_catalog *catalog = model ? model->catalog : NULL;
    uint64_t generation, offset;

    if (part >= expertd_catalog_n_parts(catalog, group) ||
        expert >= expertd_catalog_n_experts(catalog, group) || !catalog)
        return false;

    const DirectoryEntry *directory = model_directory(model);
    uint32_t slice = catalog_slice(&catalog->groups[group], part, expert);
    return model_in_place(model, &catalog->extents[slice]) ||
           (directory && directory_look_up(&directory[slice], &generation, &offset));
}

static bool has_misses(const expertd_model *model, uint32_t group, const Wire__Prefetch *message) {
    for (size_t part = 0; part < message->n_parts; part++)
        for (size_t i = 0; i < message->n_experts; i++)
            if (!expertd_is_resident(model, group, message->parts[part], message->experts[i]))
                return true;
    return false;
}

int expertd_prefetch(expertd_model *model, const expertd_request *expected, const float *chances) {
    Wire__Prefetch message = WIRE__PREFETCH__INIT;
    uint32_t parts[MAX_PARTS];

    if (!model || !expected || !expected->experts)
        return fail_null_argument();

    int n_parts = request_check(model, expected, parts);
    if (n_parts < 0)
        return n_parts;
    if (chances && !chances_are_valid(chances, expected->n_experts))
        return fail(EINVAL, "a guess needs a chance above 0 and up to 1");

    Connection *connection = &model->client->connection;
    message.handle = model->registration.handle;
    message.group = model->catalog->groups[expected->group].number;
    message.n_experts = expected->n_experts;
    message.experts = (uint32_t *)expected->experts;
    message.n_parts = (size_t)n_parts;
    message.parts = parts;
    message.n_chances = chances ? expected->n_experts : 0;
    message.chances = (float *)chances;
    if (!connection_takes_news(connection) || !model_directory(model) ||
        !has_misses(model, expected->group, &message))
        return 0;

    /* The reads would otherwise evict the very slices that the client is computing with. */
    request_queue_leases(&model->client->request);
    connection_queue(connection, TO_DAEMON(PREFETCH, prefetch, &message));
    connection_flush(connection);
    model->has_prefetch = true;
    model->prefetch_group = message.group;
    return 0;
}
