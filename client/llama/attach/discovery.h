/* Finds the ggml of this process, or says why it cannot be used. It tries the dynamic symbols, then the
 * executable's .symtab, and last the backends that were loaded as libraries. */
#pragma once

#include "proto/run_stats.h"

/* Attaches to the devices of every ggml that is loaded. `caller` is an address in the code that is opening a
 * model. Returns -ENODEV if the process has no ggml. Other failures say why, and what to change. */
int discovery_attach(const void *caller);

/* Gives the answer that discovery_attach() would give for what is loaded now, but starts no backend and
 * changes nothing. So it can be called before main(). */
BuildReport discovery_report(void);
