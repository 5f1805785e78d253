#include "daemon/configure.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <systemd/sd-daemon.h>

#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"
#include "daemon/model/pins.h"

void configure_tell_status(const Daemon *daemon) {
    const Wire__Counters *n = &daemon->counters;
    CacheStats cache = cache_stats(daemon->cache);

    sd_notifyf(false, "STATUS=%s of %s in use, %.1f%% hits, %s read", size_format(cache.resident_bytes).text,
               size_format(cache.budget).text, 100 * (double)n->hits / (double)MAX(n->hits + n->misses, 1),
               size_format(n->bytes_read).text);
}

int configure_resize(Daemon *daemon, uint64_t budget) {
    CacheStats cache = cache_stats(daemon->cache);
    uint64_t ceiling = daemon->arena.memory.size;
    ModelRecord *model;

    budget = align_down(budget, READ_UNIT);
    if (budget > ceiling)
        return fail(ERANGE,
                    "the arena cannot grow past %s, its maximum since the daemon started; set Arena or "
                    "ArenaMax, and restart it",
                    size_format(ceiling).text);
    /* Only whole huge pages go back to the system. */
    if (budget < ceiling && budget >= HUGE_PAGE)
        budget = align_down(budget, HUGE_PAGE);
    if (budget < ARENA_SMALLEST)
        return fail(ERANGE, "the smallest arena is %s", size_format(ARENA_SMALLEST).text);

    uint64_t pin_limit = cache_pin_limit(daemon->cache, budget);
    if (budget < cache.budget && cache.pinned_blocks > pin_limit)
        return fail(ENOSPC, "%s is pinned, and an arena of %s has room for %s of pins; unpin first",
                    size_format(cache.pinned_blocks).text, size_format(budget).text,
                    size_format(pin_limit).text);

    if (budget != cache.budget)
        log_line(LOG_INFO, "resizing the arena to %s", size_format(budget).text);
    cache_set_budget(daemon->cache, budget);
    TAILQ_FOREACH (model, &daemon->models.list, link)
        if (model_state_find_pins(model->state, model->id, NULL))
            pins_apply(model);
    configure_tell_status(daemon);
    return 0;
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

static int apply(Daemon *daemon, const Settings *new) {
    const Settings *old = &daemon->settings;
    const char *fixed = strcmp(new->socket, old->socket) != 0                     ? "Socket"
                        : strcmp(new->state_directory, old->state_directory) != 0 ? "StateDir"
                        : new->ceiling_bytes != old->ceiling_bytes                ? "ArenaMax"
                                                                                  : NULL;

    if (fixed)
        return fail(EINVAL, "%s: a change of %s needs a restart", daemon->origin->file, fixed);

    int r = configure_resize(
        daemon, new->arena_bytes ? new->arena_bytes : MIN(daemon->default_budget, daemon->arena.memory.size));
    if (r < 0)
        return r;
    daemon->settings = *new;
    cache_set_preload(daemon->cache, new->preload);
    return 0;
}

int configure_adopt(Daemon *daemon, int result, const Settings *new) {
    int r = result < 0 ? result : apply(daemon, new);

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
