/* llama.cpp's config.ini files, which apply before its variables and flags. */
#pragma once

#include <limits.h>
#include <stdbool.h>

typedef struct {
    char value[PATH_MAX];
    char file[PATH_MAX];
} Configured;

/* Gives each of the files in turn, from index 0. They need not exist. */
bool config_ini_path(unsigned index, char ret[PATH_MAX]);
/* Finds the value that the files give every model, under one of `keys`. Returns false if they give none. */
bool config_ini_find(const char *keys, Configured *ret);
