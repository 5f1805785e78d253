/* Prints the daemon's statistics as text and tables. */
#pragma once

#include <stdio.h>

#include "proto/expertd.pb-c.h"

void overview_totals(FILE *to, const Wire__Stats *stats);
int overview_models(FILE *to, const Wire__Stats *stats);
int overview_clients(FILE *to, const Wire__Stats *stats);
int overview_absent_pins(FILE *to, const Wire__Stats *stats);
int overview_mirrors(FILE *to, const Wire__Stats *stats);
int overview_devices(FILE *to, const Wire__Stats *stats);

typedef struct {
    char text[400];
} OverviewText;

/* The budget, the target, and what limits it now. */
OverviewText overview_budget(const Wire__Stats *stats);
OverviewText overview_guesses(const Wire__Counters *counters);
