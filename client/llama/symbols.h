/* Finds libraries and symbols through the dynamic loader. */
#pragma once

#include <stdbool.h>

/* A handle for dlsym(), or NULL. It is never closed, so addresses found through it stay valid. */
void *library_holding(const void *address);

/* Whether the library asks the loader for `name`, as it does even for its own functions unless it was linked
 * with -Bsymbolic. */
bool library_imports(void *library, const char *name);

/* The function that `caller` would have reached without this library. Ends the process if there is none. */
void *original_function(const char *name, const void *caller);
