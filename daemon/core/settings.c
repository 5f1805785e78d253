#include "daemon/core/settings.h"

#include <ctype.h>
#include <errno.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/config.h"
#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"

/* The user's next command finds the arena warm, and the memory is back soon after the last. */
#define AUTOMATIC_IDLE_SECONDS 60

const SettingName setting_names[N_SETTINGS] = {
    {"Arena", "arena"},     {"ArenaMin", "arena-min"},     {"ArenaMax", "arena-max"},
    {"Socket", "socket"},   {"StateDir", "state-dir"},     {"ExitIdle", "exit-idle"},
    {"Preload", "preload"}, {"AdminGroup", "admin-group"},
};

static int set_path(char setting[PATH_MAX], const char *value) {
    if (!*value || strlen(value) >= PATH_MAX)
        return fail(EINVAL, "the path is empty or too long");
    memcpy(setting, value, strlen(value) + 1);
    return 0;
}

static int set_seconds(uint64_t *setting, const char *value) {
    char *end;
    uint64_t seconds = strtoull(value, &end, 10);

    if (!isdigit((unsigned char)*value) || *end || seconds > UINT32_MAX)
        return fail(EINVAL, "'%s' is not a whole number of seconds", value);
    *setting = seconds;
    return 0;
}

static int set_least(uint64_t *setting, const char *value) {
    *setting = 0;
    return strcmp(value, "0") == 0 ? 0 : size_parse_arena(value, setting);
}

static int set_group(gid_t *setting, const char *name) {
    const struct group *group = getgrnam(name);

    if (!group)
        return fail(EINVAL, "there is no group '%s'", name);
    *setting = group->gr_gid;
    return 0;
}

static int set(Settings *settings, SettingId which, const char *value) {
    switch (which) {
    case SETTING_ARENA:
        return size_parse_limit(value, &settings->arena_limit);
    case SETTING_ARENA_MIN:
        return set_least(&settings->arena_least, value);
    case SETTING_ARENA_MAX:
        return size_parse_arena(value, &settings->arena_span);
    case SETTING_SOCKET:
        return set_path(settings->socket, value);
    case SETTING_STATE_DIR:
        return set_path(settings->state_directory, value);
    case SETTING_EXIT_IDLE:
        return set_seconds(&settings->idle_seconds, value);
    case SETTING_PRELOAD:
        return config_parse_boolean(value, &settings->preload);
    default:
        return set_group(&settings->admin_group, value);
    }
}

typedef struct {
    Settings *settings;
    bool seen[N_SETTINGS];
} Reading;

static int set_key(void *userdata, const char *key, const char *value) {
    Reading *reading = userdata;

    for (SettingId i = 0; i < N_SETTINGS; i++) {
        if (strcasecmp(key, setting_names[i].key) != 0 && strcasecmp(key, setting_names[i].flag) != 0)
            continue;
        if (reading->seen[i])
            return fail(EINVAL, "%s is set twice", setting_names[i].key);
        reading->seen[i] = true;
        return set(reading->settings, i, value) < 0
                   ? fail(EINVAL, "%s: %s", setting_names[i].key, error_text())
                   : 0;
    }
    return fail(EINVAL,
                "unknown key '%s'; the keys are Arena, ArenaMin, ArenaMax, Socket, StateDir, ExitIdle, "
                "Preload and AdminGroup",
                key);
}

static int apply_flags(const Origin *origin, Settings *settings) {
    for (SettingId i = 0; i < N_SETTINGS; i++)
        if (origin->flags[i] && set(settings, i, origin->flags[i]) < 0)
            return fail(EINVAL, "--%s: %s", setting_names[i].flag, error_text());

    uint64_t most = settings->arena_span ? settings->arena_span : UINT64_MAX;
    if (settings->arena_least > MIN(settings->arena_limit, most))
        return fail(EINVAL, "the arena's minimum, %s, is more than it may take, %s",
                    size_format(settings->arena_least).text,
                    size_format(MIN(settings->arena_limit, most)).text);
    if (settings->arena_limit != ARENA_AUTO && settings->arena_limit > most)
        return fail(EINVAL, "the arena, %s, is larger than ArenaMax, %s",
                    size_format(settings->arena_limit).text, size_format(settings->arena_span).text);
    return 0;
}

int settings_check_flags(const Origin *origin) {
    return apply_flags(origin, &(Settings){.arena_limit = ARENA_AUTO});
}

int settings_read(const Origin *origin, Settings *ret) {
    Reading reading = {ret};
    const char *from_systemd = getenv("STATE_DIRECTORY");

    *ret = (Settings){.arena_limit = ARENA_AUTO, .preload = true, .admin_group = NO_GROUP};
    ret->idle_seconds = origin->is_automatic ? AUTOMATIC_IDLE_SECONDS : 0;
    if (from_systemd)
        set_path(ret->state_directory, from_systemd);

    int r = origin->file ? config_read(origin->file, "expertd", set_key, &reading) : 0;
    for (SettingId i = 0; r == 0 && i < N_SETTINGS; i++)
        if (reading.seen[i] && origin->flags[i])
            log_line(LOG_NOTICE, "--%s overrides %s in %s", setting_names[i].flag, setting_names[i].key,
                     origin->file);
    return r < 0 ? r : apply_flags(origin, ret);
}
