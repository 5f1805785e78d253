#include "client/lib/client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

/* The daemon reads a little of a model before it answers a catalog, and the disk may be busy or asleep. */
#define OPEN_TIMEOUT (10 * SECOND)
#define MOST_HELD_CORES 65536

_Static_assert(N_RUN_COUNTERS == N_COUNTERS, "both list the same counters");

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

/* The daemon says whether the model is mapped. Without one, that stays as it is. */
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

/* `expertctl run` sums these up, also for a process that is killed. */
static void publish_counters(expertd_client *client) {
    for (expertd_counter i = 0; i < N_COUNTERS; i++) {
        uint64_t count = expertd_get_counter(client, i);

        if (count != client->published[i])
            client->run_stats->counters[i] += count - client->published[i];
        client->published[i] = count;
    }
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
    publish_counters(client);
}

void expertd_cancel(expertd_model *model) {
    if (model && model->client->request.model == model)
        client_end_request(model->client);
}

static void add_pace(expertd_client *client, Phase phase, const Wire__Pace *increase) {
    pace_add(&client->unreported[phase], increase);
    pace_add(&client->run_stats->paces[phase], increase);
}

static void add_late_reads(expertd_client *client) {
    Wire__Pace late;
    uint64_t bytes_read = expertd_get_counter(client, EXPERTD_BYTES_READ);

    add_pace(client, timing_take_late_reads(&client->timing, bytes_read, &late), &late);
}

void expertd_close(expertd_model *model) {
    if (!model)
        return;
    connection_check_socket(&model->client->connection);
    expertd_cancel(model);
    expertd_flush(model->client);
    connection_unregister(&model->client->connection, &model->registration, !model->client->request.model);
    add_late_reads(model->client);
    publish_counters(model->client);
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
    return client ? client->connection.budget_bytes : 0;
}

static TimingMark mark_of(const expertd_client *client) {
    return (TimingMark){now_ns(), client->counters[EXPERTD_STALL_NS],
                        expertd_get_counter(client, EXPERTD_BYTES_READ)};
}

void client_time_request(expertd_client *client, uint64_t bytes, bool has_misses) {
    const ActiveRequest *request = &client->request;
    const expertd_catalog *catalog = request->model->catalog;
    uint32_t layer = catalog->groups[request->group].layer;

    if (!timing_is_in_batch(&client->timing)) {
        add_late_reads(client);
        timing_begin_batch(&client->timing, mark_of(client), request->n_tokens, layer,
                           catalog->groups[0].layer != catalog->groups[catalog->n_groups - 1].layer);
        client->run_stats->model = expertd_model_id(request->model);
    }
    timing_count_request(&client->timing, request->n_tokens, layer, bytes, has_misses);
}

static void end_batch(expertd_client *client) {
    Wire__Pace batch;
    Phase phase = timing_end_batch(&client->timing, mark_of(client), &batch);

    batch.held_ns = (uint64_t)(client->held_cores * (double)batch.time_ns);
    add_pace(client, phase, &batch);
    client->run_stats->n_threads = client->n_threads;
    client->run_stats->most_threads = client->most_threads;
}

/* Returns NULL if there is nothing to report. */
static Wire__Pace *take_pace(expertd_client *client, Phase phase, Wire__Pace *room) {
    *room = client->unreported[phase];
    wire__pace__init(&client->unreported[phase]);
    return room->tokens || room->bytes_read ? room : NULL;
}

static uint64_t take_increase(expertd_client *client, expertd_counter counter) {
    uint64_t increase = client->counters[counter] - client->reported[counter];

    client->reported[counter] += increase;
    return increase;
}

void expertd_flush(expertd_client *client) {
    Wire__Report report = WIRE__REPORT__INIT;
    Wire__Pace generation, prompt;

    if (!client)
        return;
    if (!client->request.model && timing_is_in_batch(&client->timing))
        end_batch(client);
    request_queue_progress(&client->request);
    if (client->lacks_news && !client->request.model) {
        connection_ask_for_news(&client->connection);
        client->lacks_news = false;
    }
    if (connection_takes_news(&client->connection) &&
        memcmp(client->counters, client->reported, sizeof(client->counters)) != 0) {
        report.stall_ns = take_increase(client, EXPERTD_STALL_NS);
        report.private_reads = take_increase(client, EXPERTD_PRIVATE_READS);
        report.retries = take_increase(client, EXPERTD_RETRIES);
        report.decode_ops = take_increase(client, EXPERTD_DECODE_OPS);
        report.prefill_ops = take_increase(client, EXPERTD_PREFILL_OPS);
        report.bytes_uploaded = take_increase(client, EXPERTD_BYTES_UPLOADED);
        report.generation = take_pace(client, PHASE_GENERATION, &generation);
        report.prompt = take_pace(client, PHASE_PROMPT, &prompt);
        report.threads = client->n_threads;
        report.most_threads = client->most_threads;
        memcpy(client->reported, client->counters, sizeof(client->counters));
        connection_queue(&client->connection, TO_DAEMON(REPORT, report, &report));
    }
    connection_flush(&client->connection);
}

uint64_t expertd_get_counter(const expertd_client *client, expertd_counter counter) {
    if (!client || (unsigned)counter >= N_COUNTERS)
        return 0;
    if (counter == EXPERTD_BYTES_READ)
        return client->counters[counter] + client->connection.bytes_read_before +
               client->connection.bytes_read;
    return client->counters[counter];
}

void expertd_count_op(expertd_client *client, expertd_counter path) {
    if (!client || (path != EXPERTD_DECODE_OPS && path != EXPERTD_PREFILL_OPS))
        return;
    client->counters[path]++;
    publish_counters(client);
}

void expertd_set_threads(expertd_client *client, uint32_t n_threads) {
    if (client)
        client->n_threads = n_threads;
}

void expertd_set_cores(expertd_client *client, uint32_t most_threads, double held_cores) {
    if (!client)
        return;
    client->most_threads = most_threads;
    client->held_cores = held_cores > 0 ? MIN(held_cores, MOST_HELD_CORES) : 0;
}

void expertd_count_upload(expertd_client *client, uint64_t bytes) {
    if (!client)
        return;
    client->counters[EXPERTD_BYTES_UPLOADED] += bytes;
    publish_counters(client);
}
