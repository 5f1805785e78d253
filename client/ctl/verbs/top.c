/* `top` asks the daemon once a second, and draws a whole frame. It outlasts a restart of the daemon. */
#include <errno.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/output/screen.h"
#include "client/ctl/output/statistics.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/expertd.pb-c.h"
#include "proto/messages.h"

/* Two maps side by side, of what is resident and of what is hot: layers down, experts across.
 * Where a model has more of either than there is room for, a cell stands for several. */
#define LABEL_WIDTH 8
#define GAP 2
#define LEVELS 5
#define PINNED_GLYPH "P"

typedef struct {
    double n_experts, resident, pinned, heat;
} HeatmapCell;

typedef struct {
    const Wire__Usage *usage;
    size_t n_rows, n_columns, most_experts;
    double hottest;
} Heatmap;

static const char *glyph(unsigned level) {
    static const char *const unicode[LEVELS] = {"\u00b7", "\u2591", "\u2592", "\u2593", "\u2588"};
    static const char *const ascii[LEVELS] = {".", ":", "+", "*", "#"};

    return (strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? unicode : ascii)[level];
}

static size_t first_group(const Heatmap *map, size_t row) {
    return row * map->usage->profile->n_groups / map->n_rows;
}

static HeatmapCell cell_at(const Heatmap *map, size_t row, size_t column) {
    const Wire__Usage *usage = map->usage;
    size_t first = column * map->most_experts / map->n_columns,
           end = (column + 1) * map->most_experts / map->n_columns;
    size_t number = 0, n_all = MIN(usage->residence.len, usage->heat.len);
    HeatmapCell cell = {0};

    for (size_t g = 0; g < first_group(map, row + 1); number += usage->profile->groups[g++]->n_hits)
        for (size_t e = first; g >= first_group(map, row) &&
                               e < MIN(end, usage->profile->groups[g]->n_hits) && number + e < n_all;
             e++) {
            uint8_t residence = usage->residence.data[number + e];

            cell.n_experts++;
            cell.resident += residence >= RESIDENCE_RESIDENT ? 1 : residence == RESIDENCE_IN_PART ? 0.5 : 0;
            cell.pinned += residence == RESIDENCE_PINNED;
            cell.heat += usage->heat.data[number + e];
        }
    return cell;
}

static unsigned level_of(double share) {
    return (unsigned)ceil(MIN(share, 1) * (LEVELS - 1));
}

static void draw_cell(FILE *to, const Heatmap *map, HeatmapCell cell, bool of_heat) {
    if (cell.n_experts == 0) {
        fputc(' ', to);
    } else if (of_heat) {
        unsigned level = level_of(cell.heat / cell.n_experts / map->hottest);

        fprintf(to, "%s%s", style(level > 2 ? STYLE_BAD : level ? STYLE_WARNING : STYLE_WEAK), glyph(level));
    } else if (2 * cell.pinned >= cell.n_experts) {
        fprintf(to, "%s" PINNED_GLYPH, style(STYLE_HEADING));
    } else {
        fprintf(to, "%s%s", style(cell.resident > 0 ? STYLE_GOOD : STYLE_WEAK),
                glyph(level_of(cell.resident / cell.n_experts)));
    }
    fputs(style(STYLE_PLAIN), to);
}

static void draw_row(FILE *to, const Heatmap *map, size_t row, size_t panel) {
    Wire__GroupProfile *const *groups = map->usage->profile->groups;
    unsigned first = groups[first_group(map, row)]->layer,
             last = groups[first_group(map, row + 1) - 1]->layer;
    char label[32];

    snprintf(label, sizeof(label), first == last ? "%u" : "%u-%u", first, last);
    fprintf(to, "%*s ", LABEL_WIDTH - 1, label);
    for (size_t column = 0; column < map->n_columns; column++)
        draw_cell(to, map, cell_at(map, row, column), false);
    fprintf(to, "%*s", (int)(panel - map->n_columns), "");
    for (size_t column = 0; column < map->n_columns; column++)
        draw_cell(to, map, cell_at(map, row, column), true);
    fputc('\n', to);
}

/* The fewest cells, up to `room`, that each stand for the same number of things. */
static size_t cells_for(size_t n, size_t room) {
    return divide_up(n, divide_up(n, room));
}

/* Takes at most `height` lines of `width` columns, its heading and legend included. */
static void heatmap_draw(FILE *to, const Wire__Usage *usage, unsigned width, unsigned height) {
    Heatmap map = {.usage = usage, .hottest = 1};

    for (size_t g = 0; usage->profile && g < usage->profile->n_groups; g++)
        map.most_experts = MAX(map.most_experts, usage->profile->groups[g]->n_hits);
    if (!map.most_experts || height < 3 || width < LABEL_WIDTH + GAP + 2)
        return;
    map.n_rows = cells_for(usage->profile->n_groups, height - 2);
    map.n_columns = cells_for(map.most_experts, (width - LABEL_WIDTH - GAP) / 2);
    for (size_t i = 0; i < map.n_rows * map.n_columns; i++) {
        HeatmapCell cell = cell_at(&map, i / map.n_columns, i % map.n_columns);

        map.hottest = MAX(map.hottest, cell.heat / MAX(cell.n_experts, 1));
    }

    size_t panel = MAX(map.n_columns, strlen("RESIDENT")) + GAP;
    fprintf(to, "%s%*s %-*sHEAT%s\n", style(STYLE_HEADING), LABEL_WIDTH - 1, "LAYER", (int)panel, "RESIDENT",
            style(STYLE_PLAIN));
    for (size_t row = 0; row < map.n_rows; row++)
        draw_row(to, &map, row, panel);
    fprintf(to,
            "%*sexperts 0-%zu across; %s none %s%s%s%s most, " PINNED_GLYPH " pinned; n next model, q quit\n",
            LABEL_WIDTH, "", map.most_experts - 1, glyph(0), glyph(1), glyph(2), glyph(3), glyph(4));
}

#define INTERVAL_MILLISECONDS 1000
/* A client takes up to three lines and a device one, so both lists take two fifths of the screen at most. */
#define MOST_LISTED(height) MIN((height) / 10, 4)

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

/* `text` is what has been written to `to`, once that is flushed. */
static void draw(FILE *to, char *const *text, const Top *top, const Screen *screen) {
    const Wire__ModelStats *model = stats_find_model(top->stats->stats, top->model);
    unsigned lines_left = screen->height;

    stats_draw_top(to, top->stats->stats, top->earlier ? top->earlier->stats : NULL,
                   MOST_LISTED(screen->height));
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
    if (fflush(to) != 0)
        return;
    for (const char *c = *text; *c && lines_left; c++)
        lines_left -= *c == '\n';
    heatmap_draw(to, top->usage->usage, screen->width, lines_left);
}

static int show(const Top *top, const Screen *screen) {
    char *text = NULL;
    size_t size;
    FILE *frame = open_memstream(&text, &size);

    if (!frame)
        return fail_no_memory();
    if (top->stats)
        draw(frame, &text, top, screen);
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
    json_object *object = stats_json(top->stats->stats);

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
