#include "client/lib/client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

const char *expertd_error(void) {
    return error_text();
}

int expertd_connect(const char *socket_path, unsigned flags, expertd_client **ret) {
    if (!ret)
        return fail_null_argument();
    if (flags & ~(EXPERTD_OPTIONAL | EXPERTD_PASSIVE))
        return fail(EINVAL, "expertd_connect: unknown flags");

    expertd_client *client = calloc(1, sizeof(*client));
    if (!client)
        return fail_no_memory();
    client->optional = flags & EXPERTD_OPTIONAL;

    int r = link_init(&client->link, socket_path, flags & EXPERTD_PASSIVE);
    if (r == 0)
        link_maintain(&client->link, LINK_PATIENCE);
    if (r == 0 && client->link.state != LINK_UP && !client->optional)
        r = link_failure(&client->link);
    if (r < 0) {
        expertd_disconnect(client);
        return r;
    }
    *ret = client;
    return 0;
}

void expertd_disconnect(expertd_client *client) {
    if (!client)
        return;
    for (expertd_model *model = LIST_FIRST(&client->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        expertd_close(model);
    }
    link_deinit(&client->link);
    request_deinit(&client->request);
    free(client);
}

void expertd_on_notice(expertd_client *client, void (*handler)(const char *, void *), void *userdata) {
    if (!client)
        return;
    client->notice_handler = handler;
    client->notice_userdata = userdata;
}

void client_warn(expertd_client *client, const char *cause) {
    char text[768];

    if (client->warned)
        return;
    client->warned = true;
    snprintf(text, sizeof(text), "%s; reading experts directly, which is slower", cause);
    if (client->notice_handler)
        client->notice_handler(text, client->notice_userdata);
    else
        fprintf(stderr, "expertd: %s\n", text);
}

static int model_register(expertd_model *model) {
    Link *link = &model->client->link;
    int r = link->state == LINK_UP ? link_register(link, model->catalog, &model->registration)
                                   : link_failure(link);

    if (r < 0 && link->state == LINK_UP)
        model->refused_on = link->serial;
    return r;
}

bool model_prepare(expertd_model *model) {
    Link *link = &model->client->link;

    link_maintain(link, 0);
    if (link->state != LINK_UP || model->refused_on == link->serial)
        return false;
    if (model->registration.directory.bytes || model_register(model) == 0)
        return true;
    if (catalog_bytes(model->catalog))
        client_warn(model->client, error_text());
    return false;
}

int expertd_open(expertd_client *client, expertd_catalog *catalog, expertd_model **ret) {
    if (!client || !catalog || !ret)
        return fail_null_argument();
    if (client->request.model)
        return fail(EBUSY, "expertd_open: the client's request must be finished or cancelled first");

    expertd_model *model = calloc(1, sizeof(*model));
    int r = model ? catalog_seal(catalog) : fail_no_memory();
    if (r < 0) {
        free(model);
        return r;
    }
    model->client = client;
    model->catalog = catalog;
    LIST_INSERT_HEAD(&client->models, model, link);

    link_maintain(&client->link, client->optional ? 0 : LINK_PATIENCE);
    r = model_register(model);
    if (r < 0 && !client->optional) {
        expertd_close(model);
        return r;
    }
    if (r < 0 && catalog_bytes(catalog))
        client_warn(client, error_text());
    *ret = model;
    return 0;
}

void expertd_close(expertd_model *model) {
    if (!model)
        return;
    expertd_cancel(model);
    expertd_flush(model->client);
    link_unregister(&model->client->link, &model->registration, !model->client->request.model);
    LIST_REMOVE(model, link);
    expertd_catalog_unref(model->catalog);
    free(model);
}

uint64_t expertd_model_id(const expertd_model *model) {
    return model && model->registration.directory.bytes ? model->registration.id : 0;
}

uint64_t expertd_model_arena_growth(const expertd_model *model) {
    return model ? MIN(model->client->link.arena_uncommitted, catalog_bytes(model->catalog)) : 0;
}

static uint64_t take_increase(expertd_client *client, expertd_counter counter) {
    uint64_t increase = client->counters[counter] - client->reported[counter];

    client->reported[counter] += increase;
    return increase;
}

void expertd_flush(expertd_client *client) {
    Wire__Report report = WIRE__REPORT__INIT;

    if (!client)
        return;
    if (link_takes_news(&client->link) &&
        memcmp(client->counters, client->reported, sizeof(client->counters)) != 0) {
        report.stall_ns = take_increase(client, EXPERTD_STALL_NS);
        report.private_reads = take_increase(client, EXPERTD_PRIVATE_READS);
        report.retries = take_increase(client, EXPERTD_RETRIES);
        report.decode_ops = take_increase(client, EXPERTD_DECODE_OPS);
        report.prefill_ops = take_increase(client, EXPERTD_PREFILL_OPS);
        memcpy(client->reported, client->counters, sizeof(client->counters));
        link_queue(&client->link, TO_DAEMON(REPORT, report, &report));
    }
    link_flush(&client->link);
}

uint64_t expertd_get_counter(const expertd_client *client, expertd_counter counter) {
    if (!client || (unsigned)counter >= N_COUNTERS)
        return 0;
    if (counter == EXPERTD_BYTES_READ)
        return client->counters[counter] + client->link.bytes_read_before + client->link.bytes_read;
    return client->counters[counter];
}

void expertd_count_op(expertd_client *client, expertd_counter path) {
    if (client && (path == EXPERTD_DECODE_OPS || path == EXPERTD_PREFILL_OPS))
        client->counters[path]++;
}
