#include "client/ctl/output/prometheus.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/text.h"

/* A 64-bit field of a message. The name's ending gives the type, and says whether it holds nanoseconds. */
typedef struct {
    const char *name;
    size_t offset;
    const char *help;
} Metric;

static const Metric counters[] = {
    {"hits_total", offsetof(Wire__Counters, hits), "Slices found in the arena."},
    {"misses_total", offsetof(Wire__Counters, misses), "Slices not found in the arena."},
    {"reads_total", offsetof(Wire__Counters, reads), "Reads from disk."},
    {"read_bytes_total", offsetof(Wire__Counters, bytes_read), "Bytes read from disk."},
    {"read_seconds_total", offsetof(Wire__Counters, read_ns), "Sum of the latencies of reads."},
    {"disk_seconds_total", offsetof(Wire__Counters, disk_ns), "Time with reads under way."},
    {"stall_seconds_total", offsetof(Wire__Counters, stall_ns), "Time that inference waited for slices."},
    {"private_reads_total", offsetof(Wire__Counters, private_reads), "Slices that clients read themselves."},
    {"retries_total", offsetof(Wire__Counters, retries), "Slices evicted in use, and computed again."},
    {"decode_ops_total", offsetof(Wire__Counters, decode_ops), "Operations on the decode path."},
    {"prefill_ops_total", offsetof(Wire__Counters, prefill_ops), "Operations on the prefill path."},
    {"uploaded_bytes_total", offsetof(Wire__Counters, bytes_uploaded), "Bytes of experts sent to GPUs."},
    {"guesses_total", offsetof(Wire__Counters, guesses), "Slices read on a guess."},
    {"guesses_used_total", offsetof(Wire__Counters, guesses_used), "Guesses that the router then chose."},
    {"guesses_wasted_total", offsetof(Wire__Counters, guesses_wasted), "Guesses that it did not."},
    {"generated_tokens_total", offsetof(Wire__Counters, generated_tokens), "Tokens generated."},
    {"generation_seconds_total", offsetof(Wire__Counters, generation_ns), "Time that they took."},
    {"prompt_tokens_total", offsetof(Wire__Counters, prompt_tokens), "Tokens of prompts."},
    {"prompt_seconds_total", offsetof(Wire__Counters, prompt_ns), "Time that they took."},
};

static const Metric of_daemon[] = {
    {"uptime_seconds", offsetof(Wire__Stats, uptime_ns), "Time since the daemon started."},
    {"arena_bytes", offsetof(Wire__Stats, arena_bytes), "The arena's size."},
    {"target_bytes", offsetof(Wire__Stats, target_bytes), "The arena's limit."},
    {"min_bytes", offsetof(Wire__Stats, min_bytes), "The least that the size can be."},
    {"committed_bytes", offsetof(Wire__Stats, committed_bytes), "Memory that the arena really takes."},
    {"resident_bytes", offsetof(Wire__Stats, resident_bytes), "Expert weights in the arena."},
    {"pinned_bytes", offsetof(Wire__Stats, pinned_bytes), "Expert weights that are pinned."},
    {"evictions_total", offsetof(Wire__Stats, evictions), "Slices evicted."},
    {"revocations_total", offsetof(Wire__Stats, revocations), "Leases taken from stopped clients."},
    {"uring_reads_total", offsetof(Wire__Stats, uring_reads), "Direct reads through io_uring."},
    {"pool_reads_total", offsetof(Wire__Stats, pool_reads), "Direct reads by threads."},
    {"buffered_reads_total", offsetof(Wire__Stats, buffered_reads), "Reads through the page cache."},
    {"failed_reads_total", offsetof(Wire__Stats, failed_reads), "Reads that failed."},
    {"compacted_bytes_total", offsetof(Wire__Stats, compacted_bytes),
     "Pinned weights moved within the arena."},
    {"longest_turn_seconds", offsetof(Wire__Stats, longest_turn_ns),
     "Most CPU time of one turn of the event loop."},
};

static const Metric of_device[] = {
    {"read_bytes_total", offsetof(Wire__DeviceStats, bytes_read), "Bytes read from the device."},
    {"busy_seconds_total", offsetof(Wire__DeviceStats, busy_ns), "Its time with a read under way."},
    {"bandwidth_bytes_per_second", offsetof(Wire__DeviceStats, bandwidth), "Its recent speed while busy."},
    {"in_flight_bytes", offsetof(Wire__DeviceStats, in_flight_bytes), "Its reads under way."},
    {"window_bytes", offsetof(Wire__DeviceStats, window_bytes), "The limit on its reads under way."},
};

static const Metric of_model[] = {
    {"expert_bytes", offsetof(Wire__ModelStats, expert_bytes), "All of the model's expert weights."},
    {"resident_bytes", offsetof(Wire__ModelStats, resident_bytes), "Its weights in the arena."},
    {"pinned_bytes", offsetof(Wire__ModelStats, pinned_bytes), "Its weights that are pinned."},
};

static void print_heading(const char *scope, const Metric *metric) {
    printf("# HELP expertd_%s%s %s\n# TYPE expertd_%s%s %s\n", scope, metric->name, metric->help, scope,
           metric->name, text_ends_with(metric->name, "_total") ? "counter" : "gauge");
}

static void print_value(const Metric *metric, const void *message) {
    uint64_t value = *(const uint64_t *)((const char *)message + metric->offset);

    if (strstr(metric->name, "seconds"))
        printf(" %.6f\n", (double)value / SECOND);
    else
        printf(" %" PRIu64 "\n", value);
}

/* The daemon has already replaced control characters. */
static void print_label(const char *name, const char *value) {
    printf("%s=\"", name);
    for (; *value; value++)
        printf(strchr("\"\\", *value) ? "\\%c" : "%c", *value);
    putchar('"');
}

static void print_total(const Metric *metric, const void *message) {
    print_heading("", metric);
    printf("expertd_%s", metric->name);
    print_value(metric, message);
}

static void print_by_model(const Wire__Stats *stats, const Metric *metric, bool is_counter) {
    print_heading("model_", metric);
    for (size_t i = 0; i < stats->n_models; i++) {
        const Wire__ModelStats *model = stats->models[i];

        printf("expertd_model_%s{id=\"%" PRIu64 "\",", metric->name, model->id);
        print_label("model", model->name);
        putchar('}');
        print_value(metric, is_counter ? (const void *)model->counters : model);
    }
}

static void print_by_client(const Wire__Stats *stats, const Metric *metric) {
    print_heading("client_", metric);
    for (size_t i = 0; i < stats->n_clients; i++) {
        const Wire__ClientStats *client = stats->clients[i];

        printf("expertd_client_%s{id=\"%" PRIu64 "\",pid=\"%u\",uid=\"%u\",", metric->name, client->id,
               client->pid, client->uid);
        print_label("program", client->program);
        putchar('}');
        print_value(metric, client->counters);
    }
}

static void print_by_device(const Wire__Stats *stats, const Metric *metric) {
    print_heading("device_", metric);
    for (size_t i = 0; i < stats->n_devices; i++) {
        printf("expertd_device_%s{", metric->name);
        print_label("device", stats->devices[i]->name);
        putchar('}');
        print_value(metric, stats->devices[i]);
    }
}

static void print_limit(const Wire__Stats *stats) {
    print_heading("", &(Metric){"limited_by", 0, "1 for what sets the arena's size now."});
    printf("expertd_limited_by{");
    print_label("limit", stats->limited_by);
    puts("} 1");
    print_heading("", &(Metric){"pins_give_way", 0, "1 while the arena has no room for all pins."});
    printf("expertd_pins_give_way %d\n", stats->pins_give_way);
}

void prometheus_print(const Wire__Stats *stats) {
    print_limit(stats);
    for (size_t i = 0; i < N_ELEMENTS(of_daemon); i++)
        print_total(&of_daemon[i], stats);
    for (size_t i = 0; i < N_ELEMENTS(of_device); i++)
        print_by_device(stats, &of_device[i]);
    for (size_t i = 0; i < N_ELEMENTS(of_model); i++)
        print_by_model(stats, &of_model[i], false);
    for (size_t i = 0; i < N_ELEMENTS(counters); i++) {
        print_total(&counters[i], stats->counters);
        print_by_model(stats, &counters[i], true);
        print_by_client(stats, &counters[i]);
    }
}
