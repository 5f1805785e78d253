/* Turns what the user calls a model into its file. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Whether `model` is no file here, and may be a name or an id. Ollama's names can hold slashes. */
bool naming_is_name(const char *model);

/* Gives a path as it is. A name is looked for in the daemon, and then among the downloaded models. */
int naming_find_file(const char *model, char ret[PATH_MAX]);
