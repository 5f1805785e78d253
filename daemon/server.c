#include "daemon/server.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "daemon/dispatch.h"
#include "daemon/log.h"
#include "daemon/stats.h"

#define COMMIT_AHEAD (16 * MIB)
#define TICK (100 * MILLISECOND)
/* Well below the 2 s after which a waiting client gives up on the daemon. */
#define LEASE_PATIENCE (700 * MILLISECOND)

static void start_reads(Server *server) {
    Allocator *allocator = &server->cache.store.allocator;
    CacheRead read;

    if (allocator->capacity < server->arena.committed)
        allocator_grow(allocator, server->arena.committed);
    while (reader_has_room(&server->reader) && cache_next_read(&server->cache, &read)) {
        Handle *handle = read.tenant->userdata;
        uint64_t bytes = reader_start(&server->reader, &read, handle->sources[read.file]);

        stats_count(handle->peer, handle, &(Wire__Counters){.reads = 1, .bytes_read = bytes});
    }
    reader_submit(&server->reader);
    if (server->cache.short_of_room ||
        (allocator->free_bytes < COMMIT_AHEAD && !TAILQ_EMPTY(&server->cache.store.models)))
        arena_commit_more(&server->arena);
}

static void answer_waiting(Server *server) {
    for (Peer *peer = TAILQ_FIRST(&server->waiting), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, in_waiting);
        if (!peer->busy || request_is_ready(&peer->busy->tenant->request))
            peer_conclude(peer, dispatch_ready(peer));
    }
}

static void revoke_stale_leases(Server *server) {
    uint64_t now = now_ns();
    Peer *peer;

    TAILQ_FOREACH (peer, &server->peers, link) {
        Request *request = peer->busy ? &peer->busy->tenant->request : NULL;

        if (request && !request->revoked && !peer->waiting && now - peer->active_at > LEASE_PATIENCE) {
            request_revoke(request);
            server->revocations++;
        }
    }
}

static int on_tick(sd_event_source *source, uint64_t time, void *userdata) {
    Server *server = userdata;

    if (server->cache.short_of_room)
        revoke_stale_leases(server);
    sd_event_source_set_enabled(server->accepting, SD_EVENT_ON);
    if (server->idle_limit && TAILQ_EMPTY(&server->peers) &&
        now_ns() - server->last_departure >= server->idle_limit) {
        log_line(LOG_INFO, "exiting, as there are no clients");
        server->stopping = true;
    }
    return 0;
}

/* The clock runs only while something depends on it, so an idle daemon never wakes. */
static void schedule_tick(Server *server) {
    bool needed = server->cache.short_of_room || sd_event_source_get_enabled(server->accepting, NULL) <= 0 ||
                  (server->idle_limit && TAILQ_EMPTY(&server->peers));

    if (needed && sd_event_source_get_enabled(server->ticking, NULL) <= 0) {
        sd_event_source_set_time(server->ticking, (now_ns() + TICK) / MICROSECOND);
        sd_event_source_set_enabled(server->ticking, SD_EVENT_ONESHOT);
    }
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
    ((Server *)server)->stopping = true;
    return 0;
}

static int watch_events(Server *server) {
    static const int endings[] = {SIGTERM, SIGINT};
    sigset_t blocked;
    int r = sd_event_default(&server->loop);

    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&blocked);
    for (size_t i = 0; r >= 0 && i < N_ELEMENTS(endings); i++) {
        sigaddset(&blocked, endings[i]);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        r = sd_event_add_signal(server->loop, NULL, endings[i], on_signal, server);
    }
    if (r >= 0)
        r = sd_event_add_io(server->loop, &server->accepting, server->listener.fd, EPOLLIN, on_connection,
                            server);
    if (r >= 0)
        r = sd_event_add_time(server->loop, &server->ticking, CLOCK_MONOTONIC, 0, 1000, on_tick, server);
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

static int server_start(Server *server, const Settings *settings) {
    uint64_t size = align_down(settings->arena_bytes, READ_UNIT);

    TAILQ_INIT(&server->peers);
    TAILQ_INIT(&server->waiting);
    wire__counters__init(&server->counters);
    cache_init(&server->cache, size);
    server->started_at = server->last_departure = now_ns();
    server->idle_limit = settings->idle_seconds * SECOND;
    raise_descriptor_limit();

    int r = listener_open(&server->listener, settings->socket);
    if (r == 0)
        r = arena_init(&server->arena, size);
    if (r == 0)
        r = watch_events(server);
    if (r == 0)
        r = workers_start(server->loop);
    if (r < 0)
        return r;

    reader_init(&server->reader, server->loop, &server->cache, server->arena.memory.bytes);
    log_line(LOG_INFO, "listening on %s with an arena of %s", server->listener.path.text,
             size_format(size).text);
    sd_notifyf(false, "READY=1\nSTATUS=Serving an arena of %s", size_format(size).text);
    return 0;
}

static void server_stop(Server *server) {
    sd_notify(false, "STOPPING=1");
    sd_event_source_disable_unref(server->accepting);
    sd_event_source_disable_unref(server->ticking);
    listener_close(&server->listener);
    while (!TAILQ_EMPTY(&server->peers))
        peer_free(TAILQ_FIRST(&server->peers));
    reader_deinit(&server->reader);
    workers_stop();
    models_tidy(&server->cache, 0);
    cache_deinit(&server->cache);
    arena_deinit(&server->arena);
    sd_event_unref(server->loop);
}

int server_run(const Settings *settings) {
    Server server = {0};
    int r = server_start(&server, settings);

    while (r >= 0 && !server.stopping) {
        r = sd_event_run(server.loop, UINT64_MAX);
        if (r < 0)
            error_describe("the event loop failed: %s", strerror(-r));
        /* Answers first: a client that can compute need not wait for the next reads to be submitted. */
        answer_waiting(&server);
        start_reads(&server);
        schedule_tick(&server);
    }
    server_stop(&server);
    return MIN(r, 0);
}
