/* Finds out whether the preload library can hook a program, without running any of the program's code. */
#pragma once

#include "proto/run_stats.h"

typedef enum { LINKAGE_MISSING, LINKAGE_SCRIPT, LINKAGE_STATIC, LINKAGE_DYNAMIC } Linkage;

/* `program` is looked for in $PATH. */
Linkage linkage_of(const char *program);

/* For a dynamic program: 1 if the loader binds ggml's compute call to the preload library, 0 if not. */
int linkage_is_hooked(const char *program);
