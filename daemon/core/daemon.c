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

static uint64_t target_of(const Daemon *daemon, uint64_t setting, const MemoryVerdict *verdict) {
    uint64_t ceiling = daemon->arena.memory.size;
    uint64_t target = setting == ARENA_AUTO ? MIN(MAX(verdict->total, huge_page_size()), ceiling) : setting;

    /* Only whole huge pages go back to the system. */
    return align_down(target, target < ceiling && target >= huge_page_size() ? huge_page_size() : READ_UNIT);
}

static void apply_sizes(void *userdata) {
    Daemon *daemon = userdata;
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    ArenaSizes sizes = {.target = target_of(daemon, daemon->target, &verdict)};
    bool has_new_target = sizes.target != cache_stats(daemon->cache).target;
    ModelRecord *model;

    sizes.least = MIN(align_up(daemon->least, huge_page_size()), sizes.target);
    sizes.budget = MIN(MAX(verdict.allowance, sizes.least), sizes.target);
    daemon->memory.kept = sizes.least;
    cache_set_sizes(daemon->cache, sizes);
    if (has_new_target)
        TAILQ_FOREACH (model, &daemon->models.list, link)
            if (model_state_find_pins(model->state, model->id, NULL))
                pins_apply(model);
}

int budget_start(Daemon *daemon) {
    int r = memory_watch_start(&daemon->memory, daemon->loop, &daemon->arena, apply_sizes, daemon);

    daemon->target = daemon->settings.arena_bytes;
    daemon->least = daemon->settings.least_bytes;
    if (r == 0)
        apply_sizes(daemon);
    return r;
}

int budget_resize(Daemon *daemon, uint64_t target, uint64_t least) {
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);
    uint64_t ceiling = daemon->arena.memory.size, bytes = target_of(daemon, target, &verdict);

    if (target != ARENA_AUTO && align_down(target, READ_UNIT) > ceiling)
        return fail(ERANGE,
                    "the arena cannot grow past %s while this daemon runs; set Arena or "
                    "ArenaMax, and restart it",
                    size_format(ceiling).text);
    if (bytes < ARENA_SMALLEST)
        return fail(ERANGE, "the smallest arena is %s", size_format(ARENA_SMALLEST).text);

    uint64_t pin_limit = cache_pin_limit(daemon->cache, bytes);
    if (bytes < cache.target && cache.pinned_blocks > pin_limit)
        return fail(ENOSPC, "%s is pinned, and an arena of %s has room for %s of pins; unpin first",
                    size_format(cache.pinned_blocks).text, size_format(bytes).text,
                    size_format(pin_limit).text);

    if (bytes != cache.target)
        log_line(LOG_INFO, "resizing the arena to %s", size_format(bytes).text);
    daemon->target = target;
    daemon->least = least;
    apply_sizes(daemon);
    return 0;
}

void budget_tell_of_pins(Daemon *daemon) {
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.pins_give_way && !daemon->pins_gave_way)
        log_line(LOG_WARNING, "pins are giving way: %s is pinned, and %s leaves the arena %s",
                 size_format(cache.pinned_blocks).text, memory_watch_verdict(&daemon->memory).limit,
                 size_format(cache.budget).text);
    else if (!cache.pins_give_way && daemon->pins_gave_way)
        log_line(LOG_NOTICE, "the pins have room again, and are read back while their models are open");
    daemon->pins_gave_way = cache.pins_give_way;
}

MemoryVerdict budget_reason(Daemon *daemon) {
    MemoryVerdict verdict = memory_watch_verdict(&daemon->memory);
    CacheStats cache = cache_stats(daemon->cache);

    if (cache.budget == cache.target)
        snprintf(verdict.limit, sizeof(verdict.limit), daemon->target == ARENA_AUTO ? "ArenaMax" : "Arena");
    else if (cache.budget <= align_up(daemon->least, huge_page_size()))
        snprintf(verdict.limit, sizeof(verdict.limit), "ArenaMin");
    return verdict;
}

void configure_tell_status(const Daemon *daemon) {
    const Wire__Counters *n = &daemon->counters;
    CacheStats cache = cache_stats(daemon->cache);

    sd_notifyf(false, "STATUS=%s of %s in use, %.1f%% hits, %s read", size_format(cache.resident_bytes).text,
               size_format(cache.budget).text, 100 * (double)n->hits / (double)MAX(n->hits + n->misses, 1),
               size_format(n->bytes_read).text);
}

int configure_read(const Daemon *daemon, Settings *ret) {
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
                        : new->ceiling_bytes != old->ceiling_bytes                ? "ArenaMax"
                                                                                  : NULL;

    if (fixed)
        return fail(EINVAL, "%s: a change of %s needs a restart", daemon->origin->file, fixed);

    int r = budget_resize(daemon, new->arena_bytes, new->least_bytes);
    if (r < 0)
        return r;
    daemon->settings = *new;
    cache_set_preload(daemon->cache, new->preload);
    configure_tell_status(daemon);
    return 0;
}

int configure_adopt(Daemon *daemon, int result, const Settings *new) {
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

    job_result_keep(&reload->outcome, configure_read(reload->daemon, &reload->settings));
}

static void reload_done(Job *job) {
    Reload *reload = CONTAINER_OF(job, Reload, job);

    configure_adopt(reload->daemon, job_result_take(&reload->outcome), &reload->settings);
    free(reload);
}

void configure_reload(Daemon *daemon) {
    Reload *reload = malloc(sizeof(*reload));

    if (!reload) {
        log_line(LOG_ERR, "keeping the old settings: out of memory");
        return;
    }
    *reload = (Reload){.job = {.run = reload_run, .done = reload_done}, .daemon = daemon};
    workers_submit(&reload->job);
}
