/* The daemon's settings: flags override the configuration file, which overrides the defaults. */
#pragma once

#include <stdint.h>

typedef struct {
    char *socket; /* NULL for the default */
    char *state_directory;
    uint64_t arena_bytes;
    uint64_t idle_seconds; /* 0 to stay for ever */
} Settings;

/* `key` is a configuration file's key, in any letter case. */
int settings_set(Settings *settings, const char *key, const char *value);
int settings_read_file(Settings *settings, const char *path);
/* Fills in defaults and makes the state directory. */
int settings_complete(Settings *settings);
void settings_deinit(Settings *settings);
