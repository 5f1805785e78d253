#include "daemon/server.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/size.h"
#include "base/system.h"
#include "daemon/base/log.h"
#include "daemon/core/daemon.h"
#include "daemon/core/mapped.h"
#include "daemon/io/mirror.h"
#include "daemon/model/model_state.h"
#include "daemon/model/state_directory.h"
#include "daemon/peer/mirroring.h"
#include "daemon/peer/requests.h"
#include "daemon/peer/subscribers.h"
#include "daemon/peer/turns.h"
#include "daemon/scheduler.h"

/* A client that cannot be accepted is tried many times before it gives up, without a flood in the log. */
#define ACCEPT_RETRY (100 * MILLISECOND)
#define WARNING_INTERVAL (60 * SECOND)
/* A daemon that is killed loses no more of its profiles than this. Each save rewrites a whole file. */
#define SAVE_INTERVAL (10 * SECOND)
/* No event tells of a deleted socket or state directory, or of pages that a client has faulted back in. */
#define INSPECT_INTERVAL SECOND
/* The wait for the state to be written is long, but below systemd's. Reads that hang are not worth one. */
#define SAVE_TIMEOUT (30 * SECOND)
#define STOP_TIMEOUT (2 * SECOND)

static uint64_t descriptor_limit(void) {
    struct rlimit limit = {0};

    getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur;
}

static int on_connection(sd_event_source *source, int listening, uint32_t events, void *userdata) {
    Server *server = userdata;
    int fd = accept4(listening, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

    if (fd >= 0)
        turns_accept(&server->daemon, fd);
    if (fd >= 0 || errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
        return 0;

    /* The daemon is out of descriptors or memory, and trying again at once would only spin. */
    error_describe_errno("clients must wait, as the daemon cannot accept them");
    if (!server->warned_at || now_ns() >= server->warned_at + WARNING_INTERVAL) {
        log_line(LOG_WARNING, "%s (its limit is %" PRIu64 " open files)", error_text(), descriptor_limit());
        server->warned_at = now_ns();
    }
    server->accept_at = now_ns() + ACCEPT_RETRY;
    return sd_event_source_set_enabled(source, SD_EVENT_OFF);
}

static void on_listener_replaced(void *userdata) {
    Server *server = userdata;

    sd_event_source_set_io_fd(server->accepting, server->listener.fd);
}

static uint64_t idle_exit_time(const Daemon *daemon) {
    bool idle = daemon->settings.idle_seconds && TAILQ_EMPTY(&daemon->peers) &&
                !cache_stats(daemon->cache).pinned_blocks;

    return idle ? daemon->last_departure + daemon->settings.idle_seconds * SECOND : NEVER;
}

/* Returns when something is next due. */
static uint64_t run_clocks(Server *server, uint64_t now) {
    Daemon *daemon = &server->daemon;

    if (now >= server->accept_at) {
        sd_event_source_set_enabled(server->accepting, SD_EVENT_ON);
        server->accept_at = NEVER;
    }
    if (now >= server->inspect_at) {
        listener_inspect(&server->listener, on_listener_replaced, server);
        model_states_inspect_directory();
        arena_sweep(&daemon->arena);
        server->inspect_at = now + INSPECT_INTERVAL;
    }
    if (now >= server->save_at) {
        model_states_save_changed();
        daemon_tell_status(daemon);
        server->save_at = NEVER;
    } else if (server->save_at == NEVER && !TAILQ_EMPTY(&daemon->peers)) {
        server->save_at = now + SAVE_INTERVAL;
    }

    uint64_t exit_at = idle_exit_time(daemon);
    if (now >= exit_at) {
        log_line(LOG_INFO, "exiting, as there are no clients and no pins");
        daemon->stopping = true;
    }
    return MIN(MIN(server->accept_at, server->inspect_at), MIN(server->save_at, exit_at));
}

static int on_alarm(sd_event_source *source, uint64_t time, void *server) {
    ((Server *)server)->alarm_at = NEVER;
    return 0;
}

/* An alarm that is set too early stays, since moving it would cost a system call for every event. */
static void wake_by(Server *server, uint64_t time, uint64_t now) {
    server->has_work |= time <= now;
    if (time <= now || time >= server->alarm_at)
        return;
    server->alarm_at = time;
    sd_event_source_set_time(server->alarm, time / MICROSECOND + 1);
    sd_event_source_set_enabled(server->alarm, SD_EVENT_ONESHOT);
}

static void after_event(Server *server) {
    Daemon *daemon = &server->daemon;

    turns_serve_backlog(daemon);

    uint64_t now = now_ns(), last_departure = daemon->last_departure;
    server->has_work = false;
    /* A client whose slice has come computes while room is found for the next reads. */
    requests_answer_waiting(daemon);
    mapped_update(daemon);
    wake_by(server, scheduler_work(daemon, now), now);
    requests_wake_watchers(daemon);
    requests_answer_waiting(daemon);
    subscribers_feed(daemon);
    wake_by(server, mirroring_work(now), now);
    wake_by(server, requests_check_leases(daemon, now), now);
    if (!server->daemon.stopping)
        wake_by(server, run_clocks(server, now), now);
    /* A peer that was dropped just now may have left room or work behind. */
    server->has_work |= !TAILQ_EMPTY(&daemon->backlog) || daemon->last_departure != last_departure;
}

static void time_turn(Server *server) {
    uint64_t ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);

    if (server->processor_ns)
        server->daemon.longest_turn_ns = MAX(server->daemon.longest_turn_ns, ns - server->processor_ns);
    server->processor_ns = ns;
}

static bool try_borrow(void *userdata) {
    Server *server = userdata;

    return server->is_waiting && pthread_mutex_trylock(&server->state_lock) == 0;
}

/* The borrower starts the next reads itself. Whatever needs a socket or a timer is left to the loop. */
static void give_back(void *userdata) {
    Server *server = userdata;
    Daemon *daemon = &server->daemon;

    requests_wake_watchers(daemon);

    bool needs_loop = scheduler_work(daemon, now_ns()) < server->alarm_at || daemon->stopping ||
                      cache_needs(daemon->cache).room || requests_owe_answer(daemon) ||
                      !TAILQ_EMPTY(mirrors_in_use());
    requests_wake_watchers(daemon);
    pthread_mutex_unlock(&server->state_lock);
    if (needs_loop)
        workers_wake_loop();
}

/* Returns 1 if there is an event to dispatch. */
static int await_event(Server *server, uint64_t timeout_microseconds) {
    int r = sd_event_prepare(server->daemon.loop);

    if (r != 0)
        return r;
    server->is_waiting = true;
    pthread_mutex_unlock(&server->state_lock);
    r = sd_event_wait(server->daemon.loop, timeout_microseconds);
    server->is_waiting = false;
    pthread_mutex_lock(&server->state_lock);
    return r;
}

int server_turn(Server *server, uint64_t timeout_microseconds) {
    int r = await_event(server, server->has_work ? 0 : timeout_microseconds);

    if (r > 0)
        r = sd_event_dispatch(server->daemon.loop);
    after_event(server);
    time_turn(server);
    return r < 0 ? fail(-r, "the event loop failed: %s", strerror(-r)) : r;
}

static int on_signal(sd_event_source *source, const struct signalfd_siginfo *info, void *userdata) {
    Server *server = userdata;

    if (info->ssi_signo == SIGHUP)
        daemon_reload(&server->daemon);
    else
        server->daemon.stopping = true;
    return 0;
}

static int add_event_sources(Server *server) {
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP};
    sigset_t blocked;
    int r = sd_event_default(&server->daemon.loop);
    sd_event *loop = server->daemon.loop;

    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&blocked);
    for (size_t i = 0; r >= 0 && i < N_ELEMENTS(signals); i++) {
        sigaddset(&blocked, signals[i]);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        r = sd_event_add_signal(loop, NULL, signals[i], on_signal, server);
    }
    if (r >= 0)
        r = sd_event_add_io(loop, &server->accepting, server->listener.fd, EPOLLIN, on_connection, server);
    if (r >= 0)
        r = sd_event_add_time(loop, &server->alarm, CLOCK_MONOTONIC, 0, 1000, on_alarm, server);
    if (r >= 0)
        r = sd_event_set_watchdog(loop, true);
    return r < 0 ? fail(-r, "cannot set up the event loop: %s", strerror(-r)) : 0;
}

/* Each client holds a descriptor for every file of its models. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* The daemon is only an accelerator, so if the kernel must kill, it should choose the daemon. */
static void volunteer_for_oom_killer(void) {
    int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

    if (fd < 0 || dprintf(fd, "1000") < 0)
        log_line(LOG_WARNING, "cannot raise oom_score_adj: %s", strerror(errno));
    if (fd >= 0)
        close(fd);
}

/* The memfd is sparse, so it can be as large as the RAM. That lets `auto` follow a cgroup's limit when it is
 * raised, and a later `expertctl run` ask more of an automatic daemon. Each client maps all of it, though. */
static uint64_t span_of(const Daemon *daemon) {
    const Settings *settings = &daemon->settings;
    uint64_t asked = settings->arena_limit == ARENA_AUTO ? 0 : settings->arena_limit;
    struct rlimit addresses = {0}, file_size;

    getrlimit(RLIMIT_AS, &addresses);
    if (settings->arena_span ||
        (asked && (!daemon->origin->is_automatic || addresses.rlim_cur != RLIM_INFINITY)))
        return align_down(settings->arena_span ? settings->arena_span : asked, READ_UNIT);

    uint64_t most = (uint64_t)get_phys_pages() * (uint64_t)getpagesize();
    /* `ulimit -f` applies to a memfd too. */
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0)
        most = MIN(most, MAX(file_size.rlim_cur, huge_page_size()));
    return MAX(align_down(most, huge_page_size()), align_down(asked, READ_UNIT));
}

static int make_cache(Daemon *daemon) {
    const Settings *settings = &daemon->settings;
    Arena *arena = &daemon->arena;
    int r = arena_init(arena, span_of(daemon));

    if (r < 0)
        return r;
    daemon->cache = arena->cache =
        cache_new(arena->memory.size, huge_page_size(), arena->memory.bytes, models_cache_hooks);
    if (!daemon->cache)
        return fail_no_memory();
    cache_set_preload(daemon->cache, settings->preload);
    models_init(&daemon->models, daemon->cache);
    return 0;
}

int server_start(Server *server, const Origin *origin) {
    Daemon *daemon = &server->daemon;
    const Settings *settings = &daemon->settings;

    pthread_mutex_init(&server->state_lock, NULL);
    pthread_mutex_lock(&server->state_lock);
    daemon->origin = origin;
    TAILQ_INIT(&daemon->peers);
    TAILQ_INIT(&daemon->backlog);
    TAILQ_INIT(&daemon->waiting);
    TAILQ_INIT(&daemon->watching);
    TAILQ_INIT(&daemon->subscribers);
    wire__counters__init(&daemon->counters);
    daemon->started_at = daemon->last_departure = now_ns();
    server->listener = (Listener){.fd = -1, .lock_fd = -1};
    server->alarm_at = server->accept_at = server->save_at = NEVER;
    server->inspect_at = daemon->started_at + INSPECT_INTERVAL;
    /* Clients keep every core busy while they wait for the daemon's threads. */
    thread_prefer_short_turns();
    /* glibc would otherwise raise this, and then clear large allocations on the event loop. */
    mallopt(M_MMAP_THRESHOLD, (int)LARGE_ALLOCATION);
    /* Profiles and pins name models, and say how they are used. */
    umask(S_IRWXG | S_IRWXO);
    fd_reserve_standard();
    raise_descriptor_limit();
    quota_init(descriptor_limit());

    int r = settings_read(origin, &daemon->settings);
    if (r == 0)
        r = make_cache(daemon);
    if (r == 0)
        r = listener_open(&server->listener, *settings->socket ? settings->socket : NULL);
    if (r == 0)
        r = state_directory_open(settings->state_directory);
    if (r == 0)
        r = add_event_sources(server);
    if (r == 0)
        r = workers_start(daemon->loop);
    if (r == 0)
        r = log_start_thread();
    if (r == 0)
        r = daemon_start_sizing(daemon);
    if (r < 0)
        return r;

    volunteer_for_oom_killer();
    model_states_scan();
    devices_init((LoopLoan){try_borrow, give_back, server});
    log_line(LOG_INFO, "listening on %s with an arena of %s%s", server->listener.path.text,
             daemon->arena_limit == ARENA_AUTO ? "up to " : "",
             size_format(cache_stats(daemon->cache).limit).text);
    sd_notify(false, "READY=1");
    daemon_tell_status(daemon);
    return 0;
}

static bool is_saving(const Server *server) {
    return model_states_are_saving() || server->listener.inspection;
}

static bool is_working(const Server *server) {
    return !TAILQ_EMPTY(&server->daemon.peers) || !LIST_EMPTY(devices_in_use()) || workers_are_busy() ||
           server->daemon.arena.n_releases || server->has_work;
}

/* Returns whether `is_busy` became false in time. */
static bool run_while(Server *server, bool (*is_busy)(const Server *), uint64_t timeout) {
    uint64_t deadline = now_ns() + timeout;

    for (uint64_t now; is_busy(server) && (now = now_ns()) < deadline;)
        if (server_turn(server, (deadline - now) / MICROSECOND) < 0)
            break;
    return !is_busy(server);
}

/* The state is saved and unlocked before the socket goes, so a daemon that starts next can use both.
 * It returns false if a thread has stalled. What that thread may still touch is then not freed. */
static bool server_stop(Server *server) {
    Daemon *daemon = &server->daemon;

    sd_notify(false, "STOPPING=1");
    server->daemon.stopping = true;
    sd_event_source_set_enabled(server->accepting, SD_EVENT_OFF);
    for (Peer *peer = TAILQ_FIRST(&daemon->peers), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, link);
        peer_drop(peer);
    }
    model_states_save_changed();
    run_while(server, is_saving, SAVE_TIMEOUT);
    state_directory_close();
    server->accepting = sd_event_source_unref(server->accepting);
    listener_close(&server->listener);

    if (!run_while(server, is_working, STOP_TIMEOUT))
        return false;
    models_remove_all(&daemon->models);
    server->has_work = true;
    if (!run_while(server, is_working, STOP_TIMEOUT))
        return false;
    monitor_stop(&daemon->memory);
    workers_stop();
    cache_free(daemon->cache);
    arena_deinit(&daemon->arena);
    sd_event_source_disable_unref(server->alarm);
    sd_event_unref(daemon->loop);
    return true;
}

int server_run(const Origin *origin) {
    static Server server;
    int r = server_start(&server, origin);

    if (r < 0) {
        listener_close(&server.listener);
        return r;
    }
    while (r >= 0 && !server.daemon.stopping)
        r = server_turn(&server, UINT64_MAX);
    if (r < 0)
        log_line(LOG_ERR, "%s", error_text());

    bool is_quiet = server_stop(&server);
    if (!is_quiet)
        log_line(LOG_WARNING, "exiting without waiting for a file system that does not answer");
    log_flush();
    /* Exit handlers must not run beside a thread that may wake up. */
    if (!is_quiet || r < 0)
        _exit(r < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
    return 0;
}
