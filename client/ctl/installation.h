/* Finds expertd's other files from where this program is, under any prefix and in the build tree. */
#pragma once

#include <limits.h>

int installation_daemon(char ret[PATH_MAX]);
int installation_preload_library(char ret[PATH_MAX]);
