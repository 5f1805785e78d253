#include "daemon/core/daemon.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <systemd/sd-daemon.h>

#include "base/error.h"
#include "base/size.h"
#include "base/system.h"
#include "daemon/base/log.h"
#include "daemon/model/pins.h"

static uint64_t limit_of(const Daemon *daemon, uint64_t setting, const MemoryReport *report) {
    uint64_t span = daemon->arena.memory.size;
    uint64_t limit = setting == ARENA_AUTO ? MIN(MAX(report->total, huge_page_size()), span) : setting;

    /* Only whole huge pages go back to the system. */
    return align_down(limit, limit < span && limit >= huge_page_size() ? huge_page_size() : READ_UNIT);
}

static void apply_sizes(void *userdata) {
    Daemon *daemon = userdata;
    MemoryReport report = monitor_report(&daemon->memory);
    ArenaSizes sizes = {.limit = limit_of(daemon, daemon->arena_limit, &report)};
    bool has_new_limit = sizes.limit != cache_stats(daemon->cache).limit;
    ModelRecord *model;

    sizes.least = MIN(align_up(daemon->arena_least, huge_page_size()), sizes.limit);
    sizes.size = MIN(MAX(report.spare, sizes.least), sizes.limit);
    daemon->memory.kept = sizes.least;
    cache_set_sizes(daemon->cache, sizes);
    if (has_new_limit)
        TAILQ_FOREACH (model, &daemon->models.list, link)
            if (model_state_find_pins(model->state, model->id, NULL))
                pins_apply(model);
}

int daemon_start_sizing(Daemon *daemon) {
    int r = monitor_start(&daemon->memory, daemon->loop, &daemon->arena, apply_sizes, daemon);

    daemon->arena_limit = daemon->settings.arena_limit;
    daemon->arena_least = daemon->settings.arena_least;
    if (r == 0)
        apply_sizes(daemon);
    return r;
}

int daemon_resize(Daemon *daemon, uint64_t limit, uint64_t least) {
    MemoryReport report = monitor_report(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);
    uint64_t span = daemon->arena.memory.size, bytes = limit_of(daemon, limit, &report);

    if (limit != ARENA_AUTO && align_down(limit, READ_UNIT) > span)
        return fail(ERANGE,
                    "the arena cannot grow past %s while this daemon runs; set Arena or "
                    "ArenaMax, and restart it",
                    size_format(span).text);
    if (bytes < ARENA_SMALLEST)
        return fail(ERANGE, "the smallest arena is %s", size_format(ARENA_SMALLEST).text);

    uint64_t pin_limit = cache_pin_limit(daemon->cache, bytes);
    if (bytes < cache.limit && cache.pinned_blocks > pin_limit)
        return fail(ENOSPC, "%s is pinned, and an arena of %s has room for %s of pins; unpin first",
                    size_format(cache.pinned_blocks).text, size_format(bytes).text,
                    size_format(pin_limit).text);

    if (bytes != cache.limit)
        log_line(LOG_INFO, "resizing the arena to %s", size_format(bytes).text);
    daemon->arena_limit = limit;
    daemon->arena_least = least;
    apply_sizes(daemon);
    return 0;
}

void daemon_log_pins(Daemon *daemon) {
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.pins_give_way && !daemon->pins_gave_way)
        log_line(LOG_WARNING, "pins are giving way: %s is pinned, and %s leaves the arena %s",
                 size_format(cache.pinned_blocks).text, monitor_report(&daemon->memory).limited_by,
                 size_format(cache.size).text);
    else if (!cache.pins_give_way && daemon->pins_gave_way)
        log_line(LOG_NOTICE, "the pins have room again, and are read back while their models are open");
    daemon->pins_gave_way = cache.pins_give_way;
}

MemoryReport daemon_size_reason(Daemon *daemon) {
    MemoryReport report = monitor_report(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.size == cache.limit)
        snprintf(report.limited_by, sizeof(report.limited_by),
                 daemon->arena_limit == ARENA_AUTO ? "ArenaMax" : "Arena");
    else if (cache.size <= align_up(daemon->arena_least, huge_page_size()))
        snprintf(report.limited_by, sizeof(report.limited_by), "ArenaMin");
    return report;
}

void daemon_tell_status(const Daemon *daemon) {
    const Wire__Counters *n = &daemon->counters;
    CacheStats cache = cache_stats(daemon->cache);

    sd_notifyf(false, "STATUS=%s of %s in use, %.1f%% hits, %s read", size_format(cache.resident_bytes).text,
               size_format(cache.size).text, 100 * (double)n->hits / (double)MAX(n->hits + n->misses, 1),
               size_format(n->bytes_read).text);
}

int daemon_read_settings(const Daemon *daemon, Settings *ret) {
    /* getgrnam() keeps its result in a static buffer. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    if (!daemon->origin->file)
        return fail(ENOENT, "the daemon was started without --config");
    pthread_mutex_lock(&lock);
    int r = settings_read(daemon->origin, ret);
    pthread_mutex_unlock(&lock);
    return r;
}

static int apply_settings(Daemon *daemon, const Settings *new) {
    const Settings *old = &daemon->settings;
    const char *fixed = strcmp(new->socket, old->socket) != 0                     ? "Socket"
                        : strcmp(new->state_directory, old->state_directory) != 0 ? "StateDir"
                        : new->arena_span != old->arena_span                      ? "ArenaMax"
                                                                                  : NULL;

    if (fixed)
        return fail(EINVAL, "%s: a change of %s needs a restart", daemon->origin->file, fixed);

    int r = daemon_resize(daemon, new->arena_limit, new->arena_least);
    if (r < 0)
        return r;
    daemon->settings = *new;
    cache_set_preload(daemon->cache, new->preload);
    daemon_tell_status(daemon);
    return 0;
}

int daemon_adopt_settings(Daemon *daemon, int result, const Settings *new) {
    int r = result < 0 ? result : apply_settings(daemon, new);

    if (r < 0)
        log_line(LOG_ERR, "keeping the old settings: %s", error_text());
    else
        log_line(LOG_INFO, "reloaded %s", daemon->origin->file);
    return r;
}

typedef struct {
    Job job;
    Daemon *daemon;
    Settings settings;
    JobResult outcome;
} Reload;

static void reload_run(Job *job) {
    Reload *reload = CONTAINER_OF(job, Reload, job);

    job_result_keep(&reload->outcome, daemon_read_settings(reload->daemon, &reload->settings));
}

static void reload_done(Job *job) {
    Reload *reload = CONTAINER_OF(job, Reload, job);

    daemon_adopt_settings(reload->daemon, job_result_take(&reload->outcome), &reload->settings);
    free(reload);
}

void daemon_reload(Daemon *daemon) {
    Reload *reload = malloc(sizeof(*reload));

    if (!reload) {
        log_line(LOG_ERR, "keeping the old settings: out of memory");
        return;
    }
    *reload = (Reload){.job = {.run = reload_run, .done = reload_done}, .daemon = daemon};
    workers_submit(&reload->job);
}
