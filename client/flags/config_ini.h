/* llama.cpp's config.ini files, which apply before its variables and flags. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef struct {
    char value[32];
    char file[PATH_MAX];
} ConfiguredMode;

/* Finds the load mode that the files give every model. Returns false if they give none. */
bool config_ini_load_mode(ConfiguredMode *ret);
