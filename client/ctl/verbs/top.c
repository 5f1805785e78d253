#include <errno.h>
#include <locale.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "client/ctl/output/heatmap.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/overview.h"
#include "client/ctl/output/screen.h"
#include "client/ctl/output/table.h"
#include "client/ctl/remote/lookup.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"

#define INTERVAL_MILLISECONDS 1000
#define HEADER_LINES 5
#define MOST_CLIENTS 4
#define MOST_DEVICE_LINES 4

static const char usage[] = "Usage: expertctl top [--model NAME] [--json]\n"
                            "\n"
                            "Watch the arena: rates, clients, and a map of one model's experts.\n"
                            "n shows the next model, q quits. Into a pipe, or with --json, it prints once.\n";

typedef struct {
    Remote remote;
    const char *wanted;
    uint64_t model;
    Wire__ToClient *stats, *earlier, *usage;
} Top;

/* With `next`, returns the model with the next id, wrapping round. Otherwise stays with `current` if it
 * exists, or takes the model with the most clients. */
static uint64_t choose_model(const Wire__Stats *stats, uint64_t current, bool next) {
    const Wire__ModelStats *best = NULL;

    if (!next && stats_find_model(stats, current))
        return current;
    for (size_t i = 0; i < stats->n_models; i++) {
        const Wire__ModelStats *model = stats->models[i];

        if (!best ||
            (next ? model->id - current - 1 < best->id - current - 1 : model->clients > best->clients))
            best = model;
    }
    return best ? best->id : 0;
}

static int sample(Top *top, bool next) {
    wire__to_client__free_unpacked(top->earlier, NULL);
    wire__to_client__free_unpacked(top->usage, NULL);
    top->earlier = top->stats;
    top->stats = top->usage = NULL;

    int r = top->remote.channel.fd < 0 ? remote_open(&top->remote) : 0;
    if (r == 0)
        r = remote_stats(&top->remote, &top->stats);
    if (r == 0 && top->wanted)
        r = stats_find_named(top->stats->stats, top->wanted, &top->model);
    top->wanted = NULL;
    if (r < 0) {
        remote_close(&top->remote);
        return r;
    }
    top->model = choose_model(top->stats->stats, top->model, next);
    /* If the model has just gone, this frame has no map. */
    if (top->model)
        remote_usage(&top->remote, top->model, false, &top->usage);
    return 0;
}

static void draw_rates(FILE *to, const Wire__Stats *now, const Wire__Stats *before) {
    const Wire__Counters *n = now->counters, *b = before ? before->counters : &(Wire__Counters){0};
    double elapsed = (double)(now->uptime_ns - (before ? before->uptime_ns : 0)) + 1;
    double hits = (double)(n->hits - b->hits), lookups = hits + (double)(n->misses - b->misses);

    print_field(to, "Arena", "%s of %s in use, %s pinned; up %s", size_format(now->resident_bytes).text,
                size_format(now->arena_bytes).text, size_format(now->pinned_bytes).text,
                figure_duration(now->uptime_ns).text);
    print_field(to, "Size", "%s", overview_size(now).text);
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

static unsigned draw_devices(FILE *to, const Wire__Stats *now, const Wire__Stats *before,
                             unsigned most_lines) {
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
    return n_shown;
}

/* A verdict takes two lines, since a narrow terminal would cut its advice off. */
static unsigned draw_verdict(FILE *to, const Wire__ClientStats *client, const Wire__Stats *stats) {
    SpeedVerdict verdict = verdict_on(client, stats);
    const char *advice = strstr(verdict.text, "; ");

    if (!advice)
        return 0;
    print_field(to, "Verdict", "%.*s", (int)(advice - verdict.text), verdict.text);
    print_field(to, "Advice", "%s", advice + strlen("; "));
    return 2;
}

static unsigned draw_clients(FILE *to, const Wire__Stats *stats, unsigned most_clients) {
    unsigned n_shown = (unsigned)MIN(stats->n_clients, most_clients), n_lines = n_shown;

    for (unsigned i = 0; i < n_shown; i++) {
        const Wire__ClientStats *client = stats->clients[i];
        const Wire__Counters *n = client->counters;

        if (i + 1 == n_shown && stats->n_clients > n_shown) {
            print_field(to, "Clients", "%zu more", stats->n_clients - i);
            continue;
        }
        print_field(to, "Client", "%u %s, %s tokens/s, %s hits, %s read, %s stalled", client->pid,
                    client->program, overview_speed(client->generation).text,
                    figure_share((double)n->hits, (double)(n->hits + n->misses)).text,
                    size_format(n->bytes_read).text, figure_duration(n->stall_ns).text);
        n_lines += draw_verdict(to, client, stats);
    }
    return n_lines;
}

static void draw(FILE *to, const Top *top, const Screen *screen) {
    const Wire__Stats *stats = top->stats->stats, *before = top->earlier ? top->earlier->stats : NULL;
    const Wire__ModelStats *model = stats_find_model(stats, top->model);

    if (before && (before->pid != stats->pid || before->uptime_ns >= stats->uptime_ns))
        before = NULL;
    draw_rates(to, stats, before);

    unsigned used = HEADER_LINES + (stats->counters->guesses > 0);
    if (stats->counters->guesses)
        print_field(to, "Guesses", "%s", overview_guesses(stats->counters).text);
    used += draw_devices(to, stats, before, MIN(screen->height / 12, MOST_DEVICE_LINES));
    used += draw_clients(to, stats, MIN(screen->height / 10, MOST_CLIENTS));
    if (!model || !top->usage) {
        print_field(to, "Model", "none");
        return;
    }
    if (model->mapped)
        print_field(to, "Model", "%s, %s mapped", model->name, size_format(model->expert_bytes).text);
    else
        print_field(to, "Model", "%s, %s of %s resident", model->name,
                    figure_share((double)model->resident_bytes, (double)model->expert_bytes).text,
                    size_format(model->expert_bytes).text);
    fputc('\n', to);
    heatmap_draw(to, top->usage->usage, screen->width, screen->height - MIN(used, screen->height));
}

static int show(const Top *top, const Screen *screen) {
    char *text = NULL;
    size_t size;
    FILE *frame = open_memstream(&text, &size);

    if (!frame)
        return fail_no_memory();
    if (top->stats)
        draw(frame, top, screen);
    else
        fprintf(frame, "Waiting for the daemon: %s\n", error_text());
    if (fclose(frame) == 0)
        screen_show(screen, text);
    free(text);
    return 0;
}

static int watch(Top *top) {
    Screen screen;
    int r, key;

    /* The locale only chooses the glyphs. Numbers keep the C locale. */
    setlocale(LC_CTYPE, "");
    screen_open(&screen);
    while ((r = show(top, &screen)) == 0 && screen.live &&
           (key = screen_wait(&screen, INTERVAL_MILLISECONDS)) != 'q')
        sample(top, key == 'n');
    screen_close(&screen);
    return r;
}

static int print_json(const Top *top) {
    json_object *object = overview_json(top->stats->stats);

    json_object_object_add(object, "map", top->usage ? json_from_message(&top->usage->usage->base) : NULL);
    return json_print(object);
}

int verb_top(int argc, char **argv) {
    enum { MODEL, JSON, HELP };
    Option options[] = {{"model", true}, {"json"}, {"help"}};
    int status =
        check_usage(options_parse_all(argc, argv, options, N_ELEMENTS(options), 0), &options[HELP], usage);
    Top top = {.wanted = options[MODEL].value};

    if (status != KEEP_GOING)
        return status;
    channel_init(&top.remote.channel, -1);

    int r = sample(&top, false);
    if (r == 0)
        r = options[JSON].value ? print_json(&top) : watch(&top);
    wire__to_client__free_unpacked(top.stats, NULL);
    wire__to_client__free_unpacked(top.earlier, NULL);
    wire__to_client__free_unpacked(top.usage, NULL);
    remote_close(&top.remote);
    return conclude(r);
}
