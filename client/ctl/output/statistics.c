#include "client/ctl/output/statistics.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/verdict.h"
#include "client/ctl/remote/remote.h"

#define COUNTER_HEADINGS ">HITS\t>READ\t>DISK/S\t>LATENCY\t>STALLED\t>DECODE\t>PREFILL"

static void begin_table(Table *table, const char *headings, bool is_verbose) {
    table_init(table, headings);
    if (!is_verbose)
        table_hide(table, (const char *[]){"DECODE", "PREFILL", "IN FLIGHT", "WINDOW", NULL});
}

static Figure hit_rate(const Wire__Counters *n) {
    return figure_share((double)n->hits, (double)(n->hits + n->misses));
}

/* Idle time is left out, so this is the speed of the disk while it was reading. */
static SizeText throughput(const Wire__Counters *n) {
    return size_format(n->disk_ns ? (uint64_t)((double)n->bytes_read * SECOND / (double)n->disk_ns) : 0);
}

static Figure latency(const Wire__Counters *n) {
    return figure_duration(n->reads ? n->read_ns / n->reads : 0);
}

static SpeedText speed(const Wire__Pace *pace) {
    return pace->tokens ? speed_format(pace_speed(pace)) : (SpeedText){"-"};
}

static void print_guesses(FILE *to, const Wire__Counters *n) {
    if (n->guesses)
        print_field(to, "Guesses", "%" PRIu64 " slices read ahead, %" PRIu64 " used, %" PRIu64 " wasted",
                    n->guesses, n->guesses_used, n->guesses_wasted);
}

StatsText stats_size(const Wire__Stats *stats) {
    StatsText size;

    snprintf(size.text, sizeof(size.text), "%s of a limit of %s%s, set by %s%s",
             size_format(stats->arena_bytes).text, size_format(stats->target_bytes).text,
             stats->auto_size ? " (auto)" : "", stats->limited_by,
             stats->pins_give_way ? "; pins are giving way" : "");
    return size;
}

static void print_totals(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    const Wire__Counters *n = stats->counters;

    print_field(to, "Daemon", "process %u, up %s", stats->pid, figure_duration(stats->uptime_ns).text);
    print_field(to, "Arena", "%s of %s in use, %s pinned", size_format(stats->resident_bytes).text,
                size_format(stats->arena_bytes).text, size_format(stats->pinned_bytes).text);
    print_field(to, "Size", "%s", stats_size(stats).text);
    print_field(to, "Hits", "%s of %" PRIu64 " slices, %" PRIu64 " evictions", hit_rate(n).text,
                n->hits + n->misses, stats->evictions);
    print_field(to, "Read", "%s at %s/s, %s a read", size_format(n->bytes_read).text, throughput(n).text,
                latency(n).text);
    print_guesses(to, n);
    print_field(to, "Stalled", "%s", figure_duration(n->stall_ns).text);
    if (is_verbose)
        print_field(to, "Ops", "%" PRIu64 " decode, %" PRIu64 " prefill", n->decode_ops, n->prefill_ops);
    if (n->bytes_uploaded)
        print_field(to, "Uploaded", "%s to GPUs", size_format(n->bytes_uploaded).text);
    if (is_verbose)
        print_field(to, "Loop", "%s of CPU in its longest turn",
                    figure_duration(stats->longest_turn_ns).text);
    if (stats->pool_reads || stats->buffered_reads || stats->failed_reads || n->private_reads)
        print_field(to, "Fallback",
                    "%s%" PRIu64 " reads without io_uring, %" PRIu64 " buffered, %" PRIu64
                    " by clients, %" PRIu64 " failed%s",
                    style(STYLE_WARNING), stats->pool_reads, stats->buffered_reads, n->private_reads,
                    stats->failed_reads, style(STYLE_PLAIN));
}

static void add_counters(Table *table, const Wire__Counters *n) {
    table_add(table, "%s", hit_rate(n).text);
    table_add(table, "%s", size_format(n->bytes_read).text);
    table_add(table, "%s", throughput(n).text);
    table_add(table, "%s", latency(n).text);
    table_add(table, "%s", figure_duration(n->stall_ns).text);
    table_add(table, "%" PRIu64, n->decode_ops);
    table_add(table, "%" PRIu64, n->prefill_ops);
}

static int print_models(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    Table table;

    begin_table(&table, ">ID\tMODEL\t>EXPERTS\t>RESIDENT\t>PINNED\t>CLIENTS\t" COUNTER_HEADINGS, is_verbose);
    for (size_t i = 0; i < stats->n_models; i++) {
        const Wire__ModelStats *model = stats->models[i];

        table_add(&table, "%" PRIu64, model->id);
        table_add(&table, "%s", model->name);
        table_add(&table, "%s", size_format(model->expert_bytes).text);
        table_add(&table, "%s", model->mapped ? "mapped" : size_format(model->resident_bytes).text);
        table_add(&table, "%s", size_format(model->pinned_bytes).text);
        table_add(&table, "%u", model->clients);
        add_counters(&table, model->counters);
    }
    return table_print(&table, to);
}

static void add_user(Table *table, uid_t uid) {
    const struct passwd *user = getpwuid(uid);

    if (user)
        table_add(table, "%s", user->pw_name);
    else
        table_add(table, "%u", uid);
}

static int print_absent_pins(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    Table table;

    begin_table(&table, "PINNED, NOT LOADED\t>EXPERTS\tUSER\tPATH", is_verbose);
    for (size_t i = 0; i < stats->n_absent_pins; i++) {
        const Wire__AbsentPins *pins = stats->absent_pins[i];

        table_add(&table, "%s", absent_pins_name(pins));
        table_add(&table, "%" PRIu64, pins->experts);
        add_user(&table, pins->uid);
        table_add(&table, "%s", *pins->path ? pins->path : "-");
    }
    return table_print(&table, to);
}

static int print_devices(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    uint64_t total = 0;
    Table table;

    for (size_t i = 0; i < stats->n_devices; i++)
        total += stats->devices[i]->bytes_read;
    begin_table(&table, "DEVICE\t>READ\t>SHARE\t>BUSY\t>DISK/S\t>IN FLIGHT\t>WINDOW", is_verbose);
    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];

        table_add(&table, "%s", device->name);
        table_add(&table, "%s", size_format(device->bytes_read).text);
        table_add(&table, "%s", figure_share((double)device->bytes_read, (double)total).text);
        table_add(&table, "%s", figure_share((double)device->busy_ns, (double)device->age_ns).text);
        table_add(&table, "%s", size_format(device->bandwidth).text);
        table_add(&table, "%s", size_format(device->in_flight_bytes).text);
        table_add(&table, "%s", size_format(device->window_bytes).text);
    }
    return table_print(&table, to);
}

static int print_mirrors(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    Table table;

    begin_table(&table, "MIRROR\t>MODEL\t>COMPARED\t>READ\tSTATE", is_verbose);
    for (size_t i = 0; i < stats->n_mirrors; i++) {
        const Wire__MirrorStats *mirror = stats->mirrors[i];

        table_add(&table, "%s", mirror->path);
        table_add(&table, "%" PRIu64, mirror->model);
        table_add(&table, "%s", figure_share((double)mirror->compared_bytes, (double)mirror->bytes).text);
        table_add(&table, "%s", size_format(mirror->bytes_read).text);
        table_add(&table, "%s%s", *mirror->problem ? "dropped: " : "in use", mirror->problem);
    }
    return table_print(&table, to);
}

int stats_print_clients(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    Table table;

    begin_table(&table, ">PID\tUSER\tPROGRAM\t>TOKENS/S\t>PROMPT/S\t" COUNTER_HEADINGS "\tMODEL", is_verbose);
    for (size_t i = 0; i < stats->n_clients; i++) {
        const Wire__ClientStats *client = stats->clients[i];

        table_add(&table, "%u", client->pid);
        add_user(&table, client->uid);
        table_add(&table, "%s", client->program);
        table_add(&table, "%s", speed(client->generation).text);
        table_add(&table, "%s", speed(client->prompt).text);
        add_counters(&table, client->counters);
        table_add(&table, "%s%s", client->n_models ? client->models[0] : "-",
                  client->n_models > 1 ? ", ..." : "");
    }

    int r = table_print(&table, to);
    for (size_t i = 0, n_said = 0; r == 0 && i < stats->n_clients; i++) {
        SpeedVerdict verdict = verdict_on(stats->clients[i], stats);

        if (verdict.limit)
            fprintf(to, "%sIn process %u, %s.\n", n_said++ ? "" : "\n", stats->clients[i]->pid, verdict.text);
    }
    return r;
}

/* Prints a table after a blank line, unless it has no rows. */
static int print_section(StatsPrinter print, size_t n_rows, FILE *to, const Wire__Stats *stats,
                         bool is_verbose) {
    if (!n_rows)
        return 0;
    fputc('\n', to);
    return print(to, stats, is_verbose);
}

int stats_print_models(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    int r = print_models(to, stats, is_verbose);

    return r < 0 ? r : print_section(print_absent_pins, stats->n_absent_pins, to, stats, is_verbose);
}

int stats_print_all(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    const struct {
        StatsPrinter print;
        size_t n_rows;
    } sections[] = {{print_devices, stats->n_devices},
                    {print_mirrors, stats->n_mirrors},
                    {print_models, stats->n_models},
                    {print_absent_pins, stats->n_absent_pins},
                    {stats_print_clients, stats->n_clients}};
    int r = 0;

    print_totals(to, stats, is_verbose);
    for (size_t i = 0; r == 0 && i < N_ELEMENTS(sections); i++)
        r = print_section(sections[i].print, sections[i].n_rows, to, stats, is_verbose);
    return r;
}

json_object *stats_json(const Wire__Stats *stats) {
    json_object *all = json_from_message(&stats->base);

    for (size_t i = 0; i < stats->n_clients; i++) {
        const Wire__ClientStats *client = stats->clients[i];
        json_object *object = json_object_array_get_idx(json_object_object_get(all, "clients"), i);
        SpeedVerdict verdict = verdict_on(client, stats);

        json_add_real(object, "generation_speed", pace_speed(client->generation));
        json_add_real(object, "prompt_speed", pace_speed(client->prompt));
        json_object_object_add(object, "verdict", verdict_json(&verdict));
    }
    return all;
}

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

static void print_limited_by(const Wire__Stats *stats) {
    print_heading("", &(Metric){"limited_by", 0, "1 for what sets the arena's size now."});
    printf("expertd_limited_by{");
    print_label("limit", stats->limited_by);
    puts("} 1");
    print_heading("", &(Metric){"pins_give_way", 0, "1 while the arena has no room for all pins."});
    printf("expertd_pins_give_way %d\n", stats->pins_give_way);
}

void stats_print_prometheus(const Wire__Stats *stats) {
    print_limited_by(stats);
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

static void draw_rates(FILE *to, const Wire__Stats *now, const Wire__Stats *before) {
    const Wire__Counters *n = now->counters, *b = before ? before->counters : &(Wire__Counters){0};
    double elapsed = (double)(now->uptime_ns - (before ? before->uptime_ns : 0)) + 1;
    double hits = (double)(n->hits - b->hits), lookups = hits + (double)(n->misses - b->misses);

    print_field(to, "Arena", "%s of %s in use, %s pinned; up %s", size_format(now->resident_bytes).text,
                size_format(now->arena_bytes).text, size_format(now->pinned_bytes).text,
                figure_duration(now->uptime_ns).text);
    print_field(to, "Size", "%s", stats_size(now).text);
    print_field(to, before ? "Now" : "Overall", "%s hits, %s/s read, %s a read, stalled %s",
                figure_share(hits, lookups).text,
                size_format((uint64_t)((double)(n->bytes_read - b->bytes_read) * SECOND / elapsed)).text,
                figure_duration((n->read_ns - b->read_ns) / MAX(n->reads - b->reads, 1)).text,
                figure_share((double)(n->stall_ns - b->stall_ns), elapsed).text);
}

/* Returns the increase in the device's counts since `before`, which may be NULL. */
static Wire__DeviceStats device_change(const Wire__DeviceStats *now, const Wire__Stats *before) {
    Wire__DeviceStats change = *now;

    for (size_t i = 0; before && i < before->n_devices; i++) {
        const Wire__DeviceStats *then = before->devices[i];

        if (strcmp(then->name, now->name) == 0 && then->age_ns < now->age_ns &&
            then->bytes_read <= now->bytes_read) {
            change.bytes_read -= then->bytes_read;
            change.busy_ns -= then->busy_ns;
            change.age_ns -= then->age_ns;
        }
    }
    return change;
}

static void draw_devices(FILE *to, const Wire__Stats *now, const Wire__Stats *before, unsigned most_lines) {
    unsigned n_shown = (unsigned)MIN(now->n_devices, most_lines);
    uint64_t total = 0;

    for (size_t i = 0; i < now->n_devices; i++)
        total += device_change(now->devices[i], before).bytes_read;
    for (unsigned i = 0; i < n_shown; i++) {
        Wire__DeviceStats change = device_change(now->devices[i], before);

        print_field(to, "Device", "%s, %s of the reads, busy %s", change.name,
                    figure_share((double)change.bytes_read, (double)total).text,
                    figure_share((double)change.busy_ns, (double)change.age_ns).text);
    }
}

/* A verdict takes two lines, since a narrow terminal would cut its advice off. */
static void draw_verdict(FILE *to, const Wire__ClientStats *client, const Wire__Stats *stats) {
    SpeedVerdict verdict = verdict_on(client, stats);
    const char *advice = strstr(verdict.text, "; ");

    if (!advice)
        return;
    print_field(to, "Verdict", "%.*s", (int)(advice - verdict.text), verdict.text);
    print_field(to, "Advice", "%s", advice + strlen("; "));
}

static void draw_clients(FILE *to, const Wire__Stats *stats, unsigned most_clients) {
    unsigned n_shown = (unsigned)MIN(stats->n_clients, most_clients);

    for (unsigned i = 0; i < n_shown; i++) {
        const Wire__ClientStats *client = stats->clients[i];
        const Wire__Counters *n = client->counters;

        if (i + 1 == n_shown && stats->n_clients > n_shown) {
            print_field(to, "Clients", "%zu more", stats->n_clients - i);
            continue;
        }
        print_field(to, "Client", "%u %s, %s tokens/s, %s hits, %s read, %s stalled", client->pid,
                    client->program, speed(client->generation).text, hit_rate(n).text,
                    size_format(n->bytes_read).text, figure_duration(n->stall_ns).text);
        draw_verdict(to, client, stats);
    }
}

void stats_draw_top(FILE *to, const Wire__Stats *now, const Wire__Stats *before, unsigned most_listed) {
    if (before && (before->pid != now->pid || before->uptime_ns >= now->uptime_ns))
        before = NULL;
    draw_rates(to, now, before);
    print_guesses(to, now->counters);
    draw_devices(to, now, before, most_listed);
    draw_clients(to, now, most_listed);
}
