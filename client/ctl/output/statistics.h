/* Every view of the daemon's statistics: `stats`, the head of `top`, JSON and Prometheus's metrics.
 *
 * A new field of the protocol's Stats or Counters is in the JSON by itself. In statistics.c, one row of a
 * table makes it a metric, a line of print_totals() shows it in `stats`, and one of draw_rates() in `top`.
 * JSON keys and metrics are a public interface, and keep their names. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>
#include <stdio.h>

#include "proto/expertd.pb-c.h"

typedef int (*StatsPrinter)(FILE *to, const Wire__Stats *stats, bool is_verbose);

int stats_print_all(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_print_models(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_print_clients(FILE *to, const Wire__Stats *stats, bool is_verbose);
json_object *stats_json(const Wire__Stats *stats);
void stats_print_prometheus(const Wire__Stats *stats);
/* The lines above the map in `top`, with rates since `before`, which may be NULL. It lists at most so many
 * devices, and as many clients. */
void stats_draw_top(FILE *to, const Wire__Stats *now, const Wire__Stats *before, unsigned most_listed);

typedef struct {
    char text[400];
} StatsText;

/* The arena's size, its limit, and what sets the size now. */
StatsText stats_size(const Wire__Stats *stats);
