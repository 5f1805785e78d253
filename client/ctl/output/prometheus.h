#pragma once

#include "proto/expertd.pb-c.h"

/* Prints the statistics on standard output, in Prometheus's text format. */
void prometheus_print(const Wire__Stats *stats);
