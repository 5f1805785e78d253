#include "daemon/server.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "cache/compaction.h"
#include "daemon/base/log.h"
#include "daemon/dispatch.h"
#include "daemon/model/pins.h"
#include "daemon/model/state_files.h"
#include "daemon/stats.h"

#define NEVER UINT64_MAX
#define TICK (100 * MILLISECOND)
#define SAVE_INTERVAL (10 * SECOND)
/* Well below the 2 s after which a waiting client gives up on the daemon. */
#define LEASE_TIMEOUT (700 * MILLISECOND)

static void answer_waiting(Server *server) {
    for (Peer *peer = TAILQ_FIRST(&server->waiting), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, in_waiting);
        if (!peer->busy || request_is_ready(&peer->busy->client->request))
            peer_conclude(peer, dispatch_ready(peer));
    }
}

static void feed_subscribers(Server *server) {
    for (Peer *peer = TAILQ_FIRST(&server->subscribers), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, in_subscribers);
        peer_conclude(peer, peer->left_behind ? fail(ENOBUFS, "it does not keep up with the routing") : 0);
    }
}

static void revoke_stale_leases(Server *server) {
    uint64_t now = now_ns();
    Peer *peer;

    TAILQ_FOREACH (peer, &server->peers, link) {
        CacheRequest *request = peer->busy ? &peer->busy->client->request : NULL;

        if (request && !request->revoked && !peer->waiting && now - peer->active_at > LEASE_TIMEOUT) {
            request_revoke(request);
            server->revocations++;
        }
    }
}

static void tell_status(const Server *server) {
    const Wire__Counters *n = &server->counters;

    sd_notifyf(false, "STATUS=%s of %s in use, %.1f%% hits, %s read",
               size_format(server->cache.store.resident_bytes).text, size_format(server->cache.budget).text,
               100 * (double)n->hits / (double)MAX(n->hits + n->misses, 1), size_format(n->bytes_read).text);
}

static uint64_t idle_exit_time(const Server *server) {
    bool idle =
        server->settings.idle_seconds && TAILQ_EMPTY(&server->peers) && !server->cache.store.pinned_blocks;

    return idle ? server->last_departure + server->settings.idle_seconds * SECOND : NEVER;
}

/* Returns when something is next due. A clock runs only while something depends on it, so an idle daemon
 * never wakes. */
static uint64_t run_clocks(Server *server, uint64_t now) {
    if (now >= server->tick_at) {
        if (server->cache.short_of_room)
            revoke_stale_leases(server);
        sd_event_source_set_enabled(server->accepting, SD_EVENT_ON);
        server->tick_at = NEVER;
    }
    if (now >= server->save_at) {
        model_states_save_all();
        tell_status(server);
        server->save_at = NEVER;
    } else if (server->save_at == NEVER && !TAILQ_EMPTY(&server->peers)) {
        server->save_at = now + SAVE_INTERVAL;
    }
    if (now >= idle_exit_time(server)) {
        log_line(LOG_INFO, "exiting, as there are no clients and no pins");
        server->stopping = true;
    }
    return MIN(server->save_at, idle_exit_time(server));
}

static int on_alarm(sd_event_source *source, uint64_t time, void *server) {
    ((Server *)server)->alarm_at = NEVER;
    return 0;
}

/* An alarm that is set too early stays, since moving it would cost a system call for every event. */
static void set_alarm(Server *server, uint64_t time) {
    if (time >= server->alarm_at)
        return;
    server->alarm_at = time;
    sd_event_source_set_time(server->alarm, time / MICROSECOND + 1);
    sd_event_source_set_enabled(server->alarm, SD_EVENT_ONESHOT);
}

static void after_event(Server *server) {
    uint64_t now = now_ns();

    /* Answers first: a client that can compute need not wait for the next reads to be submitted. */
    answer_waiting(server);
    feed_subscribers(server);
    set_alarm(server, run_clocks(server, now));
    set_alarm(server, schedule_work(server));
    /* Compaction can leave a request with nothing to wait for. */
    answer_waiting(server);
    if (server->tick_at == NEVER &&
        (server->cache.short_of_room || sd_event_source_get_enabled(server->accepting, NULL) <= 0))
        server->tick_at = now + TICK;
    set_alarm(server, server->tick_at);
}

static int on_connection(sd_event_source *source, int listening, uint32_t events, void *server) {
    int fd = accept4(listening, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

    if (fd >= 0)
        peer_accept(server, fd);
    else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
        /* Out of descriptors or memory. Trying again before the next tick would only spin. */
        sd_event_source_set_enabled(source, SD_EVENT_OFF);
    return 0;
}

static int on_signal(sd_event_source *source, const struct signalfd_siginfo *info, void *server) {
    if (info->ssi_signo == SIGHUP)
        server_reload(server);
    else
        ((Server *)server)->stopping = true;
    return 0;
}

static int watch_events(Server *server) {
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP};
    sigset_t blocked;
    int r = sd_event_default(&server->loop);

    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&blocked);
    for (size_t i = 0; r >= 0 && i < N_ELEMENTS(signals); i++) {
        sigaddset(&blocked, signals[i]);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        r = sd_event_add_signal(server->loop, NULL, signals[i], on_signal, server);
    }
    if (r >= 0)
        r = sd_event_add_io(server->loop, &server->accepting, server->listener.fd, EPOLLIN, on_connection,
                            server);
    if (r >= 0)
        r = sd_event_add_time(server->loop, &server->alarm, CLOCK_MONOTONIC, 0, 1000, on_alarm, server);
    if (r >= 0)
        r = sd_event_set_watchdog(server->loop, true);
    return r < 0 ? fail(-r, "cannot set up the event loop: %s", strerror(-r)) : 0;
}

/* Each client holds a descriptor for every file of its models. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static int choose_budget(Server *server) {
    const Settings *settings = &server->settings;
    uint64_t half = align_down(memory_read("").available / 2, HUGE_PAGE);

    server->default_budget = settings->ceiling_bytes ? MIN(half, settings->ceiling_bytes) : half;
    server->cache.budget =
        align_down(settings->arena_bytes ? settings->arena_bytes : server->default_budget, READ_UNIT);
    return server->cache.budget ? 0 : fail(ENOMEM, "cannot tell how much memory is available; give --arena");
}

int server_start(Server *server) {
    const Settings *settings = &server->settings;

    TAILQ_INIT(&server->peers);
    TAILQ_INIT(&server->waiting);
    TAILQ_INIT(&server->subscribers);
    wire__counters__init(&server->counters);
    cache_init(&server->cache, 0);
    server->listener = (Listener){.fd = -1, .lock_fd = -1};
    server->started_at = server->last_departure = now_ns();
    server->alarm_at = server->tick_at = server->save_at = NEVER;
    raise_descriptor_limit();

    int r = settings_read(server->origin, &server->settings);
    if (r == 0)
        r = choose_budget(server);
    if (r == 0 && *settings->state_directory)
        r = directory_make(settings->state_directory);
    if (r == 0)
        r = listener_open(&server->listener, *settings->socket ? settings->socket : NULL);
    if (r == 0)
        r = arena_init(&server->arena,
                       MAX(server->cache.budget, align_down(settings->ceiling_bytes, READ_UNIT)));
    if (r == 0)
        r = watch_events(server);
    if (r == 0)
        r = workers_start(server->loop);
    if (r < 0)
        return r;

    model_states_keep_in(settings->state_directory);
    reader_init(&server->reader, server->loop, &server->cache, server->arena.memory.bytes, stats_time_read,
                server);
    log_line(LOG_INFO, "listening on %s with an arena of %s", server->listener.path.text,
             size_format(server->cache.budget).text);
    sd_notify(false, "READY=1");
    tell_status(server);
    return 0;
}

static void server_stop(Server *server) {
    sd_notify(false, "STOPPING=1");
    sd_event_source_disable_unref(server->accepting);
    sd_event_source_disable_unref(server->alarm);
    listener_close(&server->listener);
    while (!TAILQ_EMPTY(&server->peers))
        peer_free(TAILQ_FIRST(&server->peers));
    model_states_save_all();
    reader_deinit(&server->reader);
    workers_stop();
    models_remove_all(&server->cache);
    cache_deinit(&server->cache);
    arena_deinit(&server->arena);
    sd_event_unref(server->loop);
}

int server_turn(Server *server, uint64_t timeout_microseconds) {
    int r = sd_event_run(server->loop, timeout_microseconds);

    after_event(server);
    return r < 0 ? fail(-r, "the event loop failed: %s", strerror(-r)) : r;
}

int server_run(const Origin *origin) {
    Server server = {.origin = origin};
    int r = server_start(&server);

    while (r >= 0 && !server.stopping)
        r = server_turn(&server, UINT64_MAX);
    server_stop(&server);
    return MIN(r, 0);
}

int server_resize(Server *server, uint64_t budget) {
    Cache *cache = &server->cache;
    uint64_t ceiling = server->arena.memory.size;
    Model *model;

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
    if (budget < cache->budget && cache->store.pinned_blocks > compaction_pin_limit(cache, budget))
        return fail(ENOSPC, "%s is pinned, and an arena of %s has room for %s of pins; unpin first",
                    size_format(cache->store.pinned_blocks).text, size_format(budget).text,
                    size_format(compaction_pin_limit(cache, budget)).text);

    if (budget != cache->budget)
        log_line(LOG_INFO, "resizing the arena to %s", size_format(budget).text);
    cache->budget = budget;
    TAILQ_FOREACH (model, &cache->store.models, link) {
        pins_apply(cache, model);
        model->background[BACKGROUND_PRELOAD].cursor = 0;
    }
    cache_settle(cache);
    tell_status(server);
    return 0;
}

static int adopt_settings(Server *server) {
    const Settings *old = &server->settings;
    Settings new;
    int r = server->origin->file ? settings_read(server->origin, &new)
                                 : fail(ENOENT, "the daemon was started without --config");

    if (r < 0)
        return r;

    const char *fixed = strcmp(new.socket, old->socket) != 0                     ? "Socket"
                        : strcmp(new.state_directory, old->state_directory) != 0 ? "StateDir"
                        : new.ceiling_bytes != old->ceiling_bytes                ? "ArenaMax"
                                                                                 : NULL;
    if (fixed)
        return fail(EINVAL, "%s: a change of %s needs a restart", server->origin->file, fixed);
    r = server_resize(server, new.arena_bytes ? new.arena_bytes
                                              : MIN(server->default_budget, server->arena.memory.size));
    if (r == 0)
        server->settings = new;
    return r;
}

int server_reload(Server *server) {
    int r = adopt_settings(server);

    if (r < 0)
        log_line(LOG_ERR, "keeping the old settings: %s", error_text());
    else
        log_line(LOG_INFO, "reloaded %s", server->origin->file);
    return r;
}
