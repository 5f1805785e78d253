/* What a client reports of its work: its counters, and the pace of each batch. Both go to the daemon, for
 * `expertctl stats`, and to the memory that `expertctl run` shares. Nothing here changes what is read. */
#include "client/lib/client.h"
#include "proto/batch_sizes.h"

/* llama.cpp begins with a batch or two of this size. */
#define WARM_UP_TOKENS 2
/* Sampling and the first dense layers lie between two tokens, and count toward the second. A pause that is
 * longer than this, and than a token, is a wait for the user. */
#define SHORTEST_IDLE_TIME (20 * MILLISECOND)
/* It is more than any machine has, and keeps a product with nanoseconds within 64 bits. */
#define MOST_HELD_CORES 65536

_Static_assert(N_RUN_COUNTERS == N_COUNTERS, "both list the same counters");

void client_publish_counters(expertd_client *client) {
    for (expertd_counter i = 0; i < N_COUNTERS; i++) {
        uint64_t count = expertd_get_counter(client, i);

        if (count != client->published[i])
            client->run_stats->counters[i] += count - client->published[i];
        client->published[i] = count;
    }
}

static void add_pace(expertd_client *client, Phase phase, const Wire__Pace *increase) {
    pace_add(&client->unreported[phase], increase);
    pace_add(&client->run_stats->paces[phase], increase);
}

static uint64_t bytes_read(const expertd_client *client) {
    return expertd_get_counter(client, EXPERTD_BYTES_READ);
}

void client_count_late_reads(expertd_client *client) {
    BatchTimer *timer = &client->timer;
    Wire__Pace late = {.bytes_read = MIN(bytes_read(client) - timer->read_at_end, timer->most_read_late)};

    timer->most_read_late = 0;
    add_pace(client, timer->phase, &late);
}

static void begin_batch(expertd_client *client, uint32_t layer) {
    const expertd_catalog *catalog = client->request.model->catalog;
    BatchTimer *timer = &client->timer;

    client_count_late_reads(client);
    timer->batch = (Wire__Pace){.tokens = client->request.n_tokens, .batches = 1};
    timer->is_uneven = false;
    timer->first_layer = layer;
    timer->is_partial = catalog->groups[0].layer != catalog->groups[catalog->n_groups - 1].layer;
    timer->began_at = now_ns();
    timer->stall_at_start = client->counters[EXPERTD_STALL_NS];
    timer->read_at_start = bytes_read(client);
    if (timer->began_at - timer->generated_at < MAX(timer->generation_ns, SHORTEST_IDLE_TIME))
        timer->batch.time_ns = timer->began_at - timer->generated_at;
    client->run_stats->model = expertd_model_id(client->request.model);
}

void client_time_request(expertd_client *client, uint64_t bytes, bool has_misses) {
    const ActiveRequest *request = &client->request;
    uint32_t layer = request->model->catalog->groups[request->group].layer;
    BatchTimer *timer = &client->timer;

    if (!timer->batch.tokens)
        begin_batch(client, layer);
    timer->is_partial &= layer == timer->first_layer;
    timer->is_uneven |= request->n_tokens != timer->batch.tokens;
    timer->batch.tokens = MAX(timer->batch.tokens, request->n_tokens);
    timer->batch.missing_requests += has_misses;
    timer->batch.bytes_used += bytes;
}

static void end_batch(expertd_client *client) {
    BatchTimer *timer = &client->timer;
    Wire__Pace batch = timer->batch;
    uint64_t now = now_ns();
    /* Of a prompt, llama.cpp sends only the last token through the last layer. */
    bool is_generation = batch.tokens <= MOST_GENERATED_TOKENS && !timer->is_uneven;

    batch.time_ns += now - timer->began_at;
    batch.held_ns = (uint64_t)(client->held_cores * (double)batch.time_ns);
    batch.stall_ns = client->counters[EXPERTD_STALL_NS] - timer->stall_at_start;
    /* The count also has what the daemon read in the background, perhaps long ago. */
    batch.bytes_read = MIN(bytes_read(client) - timer->read_at_start, batch.bytes_used);
    /* One layer is no token, and a warm-up waits for all that a model's start must do. */
    if (timer->is_partial || (!timer->has_counted && batch.tokens == WARM_UP_TOKENS))
        batch = (Wire__Pace){0};
    timer->has_counted |= batch.tokens > 0;
    timer->batch.tokens = 0;
    timer->generated_at = is_generation ? now : 0;
    timer->generation_ns = is_generation ? now - timer->began_at : 0;
    timer->read_at_end = bytes_read(client);
    timer->most_read_late = batch.bytes_used - batch.bytes_read;
    timer->phase = is_generation ? PHASE_GENERATION : PHASE_PROMPT;
    add_pace(client, timer->phase, &batch);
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
    if (!client->request.model && client->timer.batch.tokens)
        end_batch(client);
    request_queue_progress(&client->request);
    if (client->lacks_ready && !client->request.model) {
        connection_ask_for_ready(&client->connection);
        client->lacks_ready = false;
    }
    if (connection_keeps_up(&client->connection) &&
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
    client_publish_counters(client);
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
    client_publish_counters(client);
}
