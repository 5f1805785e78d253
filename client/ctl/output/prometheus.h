#pragma once

#include "proto/expertd.pb-c.h"

/* In Prometheus's text format, on standard output. */
void prometheus_print(const Wire__Stats *stats);
