/* Key=value files, read as people mean them: any line ending, UTF-8 or UTF-16 with a byte order mark,
 * indentation, quotes and trailing comments. */
#pragma once

#include <stdbool.h>

typedef int (*ConfigSetter)(void *userdata, const char *key, const char *value);

/* The file may have a heading [`section`], and no other. A failure names the file and the line. */
int config_read(const char *path, const char *section, ConfigSetter set, void *userdata);

int config_parse_boolean(const char *value, bool *ret);
