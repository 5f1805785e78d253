/* llama.cpp's config.ini files, which apply before its variables and flags. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef struct {
    char value[32];
    char file[PATH_MAX];
} Configured;

/* Finds the value that the files give every model, under one of `keys`. Returns false if they give none. */
bool config_ini_find(const char *keys, Configured *ret);
