#include "client/ctl/output/overview.h"

#include <inttypes.h>
#include <pwd.h>

#include "base/clock.h"
#include "base/size.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/table.h"
#include "client/ctl/remote/lookup.h"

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

SpeedText overview_speed(const Wire__Pace *pace) {
    return pace->tokens ? speed_format(pace_speed(pace)) : (SpeedText){"-"};
}

OverviewText overview_guesses(const Wire__Counters *counters) {
    OverviewText guesses;

    snprintf(guesses.text, sizeof(guesses.text),
             "%" PRIu64 " slices read ahead, %" PRIu64 " used, %" PRIu64 " wasted", counters->guesses,
             counters->guesses_used, counters->guesses_wasted);
    return guesses;
}

OverviewText overview_size(const Wire__Stats *stats) {
    OverviewText size;

    snprintf(size.text, sizeof(size.text), "%s of a limit of %s%s, set by %s%s",
             size_format(stats->arena_bytes).text, size_format(stats->target_bytes).text,
             stats->auto_size ? " (auto)" : "", stats->limited_by,
             stats->pins_give_way ? "; pins are giving way" : "");
    return size;
}

void overview_totals(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    const Wire__Counters *n = stats->counters;

    print_field(to, "Daemon", "process %u, up %s", stats->pid, figure_duration(stats->uptime_ns).text);
    print_field(to, "Arena", "%s of %s in use, %s pinned", size_format(stats->resident_bytes).text,
                size_format(stats->arena_bytes).text, size_format(stats->pinned_bytes).text);
    print_field(to, "Size", "%s", overview_size(stats).text);
    print_field(to, "Hits", "%s of %" PRIu64 " slices, %" PRIu64 " evictions", hit_rate(n).text,
                n->hits + n->misses, stats->evictions);
    print_field(to, "Read", "%s at %s/s, %s a read", size_format(n->bytes_read).text, throughput(n).text,
                latency(n).text);
    if (n->guesses)
        print_field(to, "Guesses", "%s", overview_guesses(n).text);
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

int overview_models(FILE *to, const Wire__Stats *stats, bool is_verbose) {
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

int overview_absent_pins(FILE *to, const Wire__Stats *stats, bool is_verbose) {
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

int overview_devices(FILE *to, const Wire__Stats *stats, bool is_verbose) {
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

int overview_mirrors(FILE *to, const Wire__Stats *stats, bool is_verbose) {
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

int overview_clients(FILE *to, const Wire__Stats *stats, bool is_verbose) {
    Table table;

    begin_table(&table, ">PID\tUSER\tPROGRAM\t>TOKENS/S\t>PROMPT/S\t" COUNTER_HEADINGS "\tMODEL", is_verbose);
    for (size_t i = 0; i < stats->n_clients; i++) {
        const Wire__ClientStats *client = stats->clients[i];

        table_add(&table, "%u", client->pid);
        add_user(&table, client->uid);
        table_add(&table, "%s", client->program);
        table_add(&table, "%s", overview_speed(client->generation).text);
        table_add(&table, "%s", overview_speed(client->prompt).text);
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

json_object *overview_verdict_json(const SpeedVerdict *verdict) {
    json_object *object = verdict->limit ? json_object_new_object() : NULL;

    if (object) {
        json_add_text(object, "limit", verdict->limit);
        json_add_real(object, "gain", verdict->gain);
        json_add_text(object, "text", verdict->text);
    }
    return object;
}

json_object *overview_json(const Wire__Stats *stats) {
    json_object *all = json_from_message(&stats->base);

    for (size_t i = 0; i < stats->n_clients; i++) {
        const Wire__ClientStats *client = stats->clients[i];
        json_object *object = json_object_array_get_idx(json_object_object_get(all, "clients"), i);
        SpeedVerdict verdict = verdict_on(client, stats);

        json_add_real(object, "generation_speed", pace_speed(client->generation));
        json_add_real(object, "prompt_speed", pace_speed(client->prompt));
        json_object_object_add(object, "verdict", overview_verdict_json(&verdict));
    }
    return all;
}
