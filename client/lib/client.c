#include "client/lib/client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

/* The daemon reads a little of a model before it answers a catalog, and the disk may be busy or asleep.
 * After this the client reads for itself, and still takes the answer when it comes. */
#define OPEN_TIMEOUT (10 * SECOND)

const char *expertd_error(void) {
    return error_text();
}

int expertd_connect(const char *socket_path, unsigned flags, expertd_client **ret) {
    if (!ret)
        return fail_null_argument();
    if (flags & ~(EXPERTD_OPTIONAL | EXPERTD_PASSIVE | EXPERTD_PARTIAL))
        return fail(EINVAL, "expertd_connect: unknown flags");

    expertd_client *client = calloc(1, sizeof(*client));
    if (!client)
        return fail_no_memory();
    client->optional = flags & EXPERTD_OPTIONAL;
    client->run_stats = run_stats_current();
    for (Phase phase = 0; phase < N_PHASES; phase++)
        wire__pace__init(&client->unreported[phase]);

    int r = connection_init(&client->connection, socket_path, flags);
    if (r == 0)
        connection_maintain(&client->connection, ANSWER_TIMEOUT);
    if (r == 0 && client->connection.state != CONNECTION_UP && !client->optional)
        r = connection_failure(&client->connection);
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
        next = LIST_NEXT(model, in_list);
        expertd_close(model);
    }
    connection_deinit(&client->connection);
    free(client->request.numbers);
    free(client->request.wanted);
    free(client->request.buffer);
    free(client);
}

void expertd_on_notice(expertd_client *client, void (*handler)(const char *, void *), void *userdata) {
    if (!client)
        return;
    client->connection.notice_handler = handler;
    client->connection.notice_userdata = userdata;
}

void client_warn(expertd_client *client, const char *cause) {
    char text[768];

    if (client->warned)
        return;
    client->warned = true;
    snprintf(text, sizeof(text), "%s; reading experts directly, which is slower", cause);
    connection_notify(&client->connection, text);
}

int model_register(expertd_model *model, uint64_t timeout) {
    Connection *connection = &model->client->connection;
    int r = connection_register(connection, model->catalog, &model->registration, model->version, timeout);

    if (r == 0 || !connection->is_moving)
        return r;
    connection_maintain(connection, ANSWER_TIMEOUT);
    return connection_register(connection, model->catalog, &model->registration, model->version, timeout);
}

/* The daemon says in the directory whether the model is mapped. Without one, that stays as it is. */
static void choose_place(expertd_model *model) {
    FileView *view = &model->catalog->view;
    const DirectoryNews *news = model_news(model);
    bool was_mapped = model->is_mapped;

    if (!was_mapped && (!news || !view->bytes || view->is_left))
        return;
    if (!was_mapped && news->is_mapped)
        model->client->counters[EXPERTD_BYTES_READ] += file_view_fill(view, &news->is_mapped);
    model->is_mapped =
        (!news || news->is_mapped || model->client->connection.mappings.blanked) && file_view_is_usable(view);
    if (!model->is_mapped)
        file_view_leave(view);
}

static bool reach_daemon(expertd_model *model) {
    Connection *connection = &model->client->connection;
    Registration *registration = &model->registration;

    model->version = model->catalog->watch.version;
    connection_maintain(connection, 0);
    if (connection->state != CONNECTION_UP)
        return false;
    if (model_directory(model))
        return true;
    if (registration->refused_on == connection->serial || connection->awaits_model)
        return false;

    int r = model_register(model, ANSWER_TIMEOUT);
    if (r < 0 && catalog_bytes(model->catalog) && !model->is_mapped)
        client_warn(model->client, error_text());
    return r == 0;
}

bool model_prepare(expertd_model *model) {
    bool is_served = reach_daemon(model);

    choose_place(model);
    return is_served;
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
    model->version = catalog->watch.version;
    LIST_INSERT_HEAD(&client->models, model, in_list);

    connection_maintain(&client->connection, client->optional ? 0 : ANSWER_TIMEOUT);
    r = model_register(model, OPEN_TIMEOUT);
    if (r < 0 && !client->optional) {
        expertd_close(model);
        return r;
    }
    if (r < 0 && catalog_bytes(catalog))
        client_warn(client, error_text());
    choose_place(model);
    *ret = model;
    return 0;
}

/* A small request's end travels with the next message, which spares the daemon a wake-up per layer. */
void client_end_request(expertd_client *client) {
    Wire__Finish finish = WIRE__FINISH__INIT;
    ActiveRequest *request = &client->request;

    if (request->model && request->sent) {
        connection_queue(&client->connection, TO_DAEMON(FINISH, finish, &finish));
        if (request->large)
            connection_flush(&client->connection);
    }
    request->model = NULL;
    client_publish_counters(client);
}

void expertd_cancel(expertd_model *model) {
    if (model && model->client->request.model == model)
        client_end_request(model->client);
}

void expertd_close(expertd_model *model) {
    if (!model)
        return;
    connection_check_socket(&model->client->connection);
    expertd_cancel(model);
    expertd_flush(model->client);
    connection_unregister(&model->client->connection, &model->registration, !model->client->request.model);
    client_count_late_reads(model->client);
    client_publish_counters(model->client);
    LIST_REMOVE(model, in_list);
    expertd_catalog_unref(model->catalog);
    free(model);
}

uint64_t expertd_model_id(const expertd_model *model) {
    return model && model->registration.directory.bytes ? model->registration.id : 0;
}

int expertd_is_mapped(const expertd_model *model) {
    return model && model->is_mapped;
}

uint64_t expertd_arena_bytes(const expertd_client *client) {
    return client ? client->connection.arena_size : 0;
}
