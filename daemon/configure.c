#include "daemon/configure.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <systemd/sd-daemon.h>

#include "base/error.h"
#include "base/size.h"
#include "daemon/base/log.h"
#include "daemon/budget.h"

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

static int apply(Daemon *daemon, const Settings *new) {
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
