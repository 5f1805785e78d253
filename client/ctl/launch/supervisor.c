#include "client/ctl/launch/supervisor.h"

#include <poll.h>

#include "base/error.h"
#include "base/macros.h"
#include "base/memory.h"
#include "base/size.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/output/console.h"

/* The pause before a restart doubles with each daemon that lives for less than the longest pause. So a single
 * loss is mended quickly, and a daemon that always dies costs little. */
#define SHORTEST_PAUSE (500 * MILLISECOND)
#define LONGEST_PAUSE (60 * SECOND)

static void watch(Supervisor *supervisor) {
    Wire__AwaitStop message = WIRE__AWAIT_STOP__INIT;
    Remote *remote = supervisor->remote;

    supervisor->connected_at = now_ns();
    supervisor->arena_limit = remote->limit_is_auto ? ARENA_AUTO : remote->arena_limit;
    supervisor->is_watching =
        remote->is_automatic &&
        channel_queue(&remote->channel, &TO_DAEMON(AWAIT_STOP, await_stop, &message)->base) == 0;
    if (supervisor->is_watching)
        channel_flush(&remote->channel);
}

void supervisor_begin(Supervisor *supervisor, Remote *remote) {
    supervisor->remote = remote;
    watch(supervisor);
}

static void plan_restart(Supervisor *supervisor) {
    bool has_lasted = supervisor->connected_at && now_ns() >= supervisor->connected_at + LONGEST_PAUSE;

    supervisor->pause =
        has_lasted || !supervisor->pause ? SHORTEST_PAUSE : MIN(2 * supervisor->pause, LONGEST_PAUSE);
    supervisor->restart_at = now_ns() + supervisor->pause;
    supervisor->connected_at = 0;
    remote_close(supervisor->remote);
}

static void take_answer(Supervisor *supervisor) {
    Wire__ToClient *answer = NULL;
    int r = exchange_receive(&supervisor->remote->channel, now_ns() + SECOND, WIRE__TO_CLIENT__BODY_DONE,
                             &answer);

    wire__to_client__free_unpacked(answer, NULL);
    supervisor->is_watching = false;
    if (r == 0)
        return;
    if (memory_oom_kills("") > supervisor->oom_kills) {
        MemorySummary memory = memory_read("");

        supervisor->oom_kills++;
        say("the daemon was killed for lack of memory: %s has %s", memory.name,
            size_format(memory.total).text);
    }
    plan_restart(supervisor);
}

static void restart(Supervisor *supervisor) {
    bool started;

    supervisor->restart_at = 0;
    if (autostart_or_connect(supervisor->remote, supervisor->arena_limit, &started) < 0) {
        say("%s", error_text());
        plan_restart(supervisor);
        return;
    }
    if (started)
        say("started the daemon again");
    watch(supervisor);
}

void supervisor_wait(Supervisor *supervisor, int fd, bool may_restart) {
    for (;;) {
        struct pollfd sources[] = {{fd, POLLIN},
                                   {supervisor->is_watching ? supervisor->remote->channel.fd : -1, POLLIN}};
        bool is_due = supervisor->restart_at && may_restart;
        uint64_t now = now_ns(), left = supervisor->restart_at - MIN(supervisor->restart_at, now);

        poll(sources, N_ELEMENTS(sources), is_due ? (int)(left / MILLISECOND) + 1 : -1);
        if (sources[1].revents)
            take_answer(supervisor);
        if (sources[0].revents)
            return;
        if (is_due && now_ns() >= supervisor->restart_at)
            restart(supervisor);
    }
}
