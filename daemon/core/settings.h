/* The daemon's settings: flags override the configuration file, which overrides the defaults. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/readers.h"

typedef enum {
    SETTING_ARENA,
    SETTING_ARENA_MIN,
    SETTING_ARENA_MAX,
    SETTING_SOCKET,
    SETTING_STATE_DIR,
    SETTING_EXIT_IDLE,
    SETTING_PRELOAD,
    SETTING_ADMIN_GROUP,
    N_SETTINGS
} SettingId;

typedef struct {
    const char *key, *flag;
} SettingName;

extern const SettingName setting_names[N_SETTINGS];

/* Where settings come from. It outlives them, so that they can be read again. */
typedef struct {
    const char *file;
    const char *flags[N_SETTINGS];
    bool is_automatic; /* expertctl started the daemon, and may stop it or start it again */
} Origin;

/* Zero or "" where not set. */
typedef struct {
    uint64_t arena_limit; /* ARENA_AUTO where not set */
    uint64_t arena_least, arena_span;
    char socket[PATH_MAX], state_directory[PATH_MAX];
    uint64_t idle_seconds;
    bool preload;
    gid_t admin_group;
} Settings;

int settings_check_flags(const Origin *origin);
int settings_read(const Origin *origin, Settings *ret);
