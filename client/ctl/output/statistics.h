/* Prints the daemon's statistics as text, tables and JSON. */
#pragma once

#include <json-c/json.h>
#include <stdio.h>

#include "client/ctl/output/verdict.h"
#include "proto/expertd.pb-c.h"

void stats_totals(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_models(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_clients(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_absent_pins(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_mirrors(FILE *to, const Wire__Stats *stats, bool is_verbose);
int stats_devices(FILE *to, const Wire__Stats *stats, bool is_verbose);

json_object *stats_json(const Wire__Stats *stats);
/* Returns NULL, which is JSON's null, if there is no verdict. */
json_object *stats_verdict_json(const SpeedVerdict *verdict);

typedef struct {
    char text[400];
} StatsText;

/* The budget, the target, and what limits it now. */
StatsText stats_size(const Wire__Stats *stats);
/* Gives "-" if `pace` has no tokens. */
SpeedText stats_speed(const Wire__Pace *pace);
StatsText stats_guesses(const Wire__Counters *counters);

/* Prints the statistics on standard output, in Prometheus's text format. */
void prometheus_print(const Wire__Stats *stats);
void draw_rates(FILE *to, const Wire__Stats *now, const Wire__Stats *before);
unsigned draw_devices(FILE *to, const Wire__Stats *now, const Wire__Stats *before, unsigned most_lines);
unsigned draw_clients(FILE *to, const Wire__Stats *stats, unsigned most_clients);
