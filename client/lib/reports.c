#include "base/clock.h"
#include "base/macros.h"
#include "client/lib/client.h"

/* Concurrent sequences and drafts share a batch, but seldom in greater numbers. */
#define MOST_GENERATED_TOKENS 32
/* llama.cpp begins with a batch or two of this size. */
#define WARM_UP_TOKENS 2
#define SHORTEST_IDLE_TIME (20 * MILLISECOND)
#define MOST_HELD_CORES 65536

_Static_assert(N_RUN_COUNTERS == N_COUNTERS, "both list the same counters");

static inline bool timing_is_in_batch(const Timing *timing) {
    return timing->batch.tokens;
}

static void timing_begin_batch(Timing *timing, TimingMark now, uint32_t n_tokens, uint32_t layer,
                               bool has_other_layers) {
    timing->batch = (Wire__Pace){.tokens = n_tokens, .batches = 1};
    timing->is_uneven = false;
    timing->first_layer = layer;
    timing->is_partial = has_other_layers;
    timing->start = now;
    /* Sampling and the first dense layers lie between two tokens. A longer pause is a wait for the user. */
    if (now.at - timing->generated_at < MAX(timing->generation_ns, SHORTEST_IDLE_TIME))
        timing->batch.time_ns = now.at - timing->generated_at;
}

static void timing_count_request(Timing *timing, uint32_t n_tokens, uint32_t layer, uint64_t bytes,
                                 bool has_misses) {
    timing->is_partial &= layer == timing->first_layer;
    timing->is_uneven |= n_tokens != timing->batch.tokens;
    timing->batch.tokens = MAX(timing->batch.tokens, n_tokens);
    timing->batch.missing_requests += has_misses;
    timing->batch.bytes_used += bytes;
}

static Phase timing_end_batch(Timing *timing, TimingMark now, Wire__Pace *ret) {
    /* Of a prompt, llama.cpp sends only the last token through the last layer. */
    bool is_generation = timing->batch.tokens <= MOST_GENERATED_TOKENS && !timing->is_uneven;

    *ret = timing->batch;
    ret->time_ns += now.at - timing->start.at;
    ret->stall_ns = now.stall_ns - timing->start.stall_ns;
    /* The count also has what the daemon read in the background, perhaps long ago. */
    ret->bytes_read = MIN(now.bytes_read - timing->start.bytes_read, ret->bytes_used);
    /* One layer is no token, and a warm-up waits for all that a model's start must do. */
    if (timing->is_partial || (!timing->has_counted && ret->tokens == WARM_UP_TOKENS))
        *ret = (Wire__Pace){0};
    timing->has_counted |= ret->tokens > 0;
    timing->batch.tokens = 0;
    timing->generated_at = is_generation ? now.at : 0;
    timing->generation_ns = is_generation ? now.at - timing->start.at : 0;
    timing->read_at_end = now.bytes_read;
    timing->most_read_late = ret->bytes_used - ret->bytes_read;
    timing->phase = is_generation ? PHASE_GENERATION : PHASE_PROMPT;
    return timing->phase;
}

static Phase timing_take_late_reads(Timing *timing, uint64_t bytes_read, Wire__Pace *ret) {
    *ret = (Wire__Pace){.bytes_read = MIN(bytes_read - timing->read_at_end, timing->most_read_late)};
    timing->most_read_late = 0;
    return timing->phase;
}

/* `expertctl run` sums these up, also for a process that is killed. */
void publish_counters(expertd_client *client) {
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

void add_late_reads(expertd_client *client) {
    Wire__Pace late;
    uint64_t bytes_read = expertd_get_counter(client, EXPERTD_BYTES_READ);

    add_pace(client, timing_take_late_reads(&client->timing, bytes_read, &late), &late);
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
