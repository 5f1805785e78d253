#include "client/ctl/output/heatmap.h"

#include <langinfo.h>
#include <math.h>
#include <string.h>

#include "client/ctl/output/table.h"
#include "proto/messages.h"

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
    size_t per_cell = (n + room - 1) / room;

    return (n + per_cell - 1) / per_cell;
}

void heatmap_draw(FILE *to, const Wire__Usage *usage, unsigned width, unsigned height) {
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
